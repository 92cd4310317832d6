"""Run under torchrun, with pairs of a dense and a compressed folder. Each rank checks itself."""

import sys
import tempfile

import peft
import pytest
import torch
import transformers as tf
from transformers.distributed import DistributedConfig

import hf_sparse
from hf_sparse import FormatError, SparseConfig, report
from hf_sparse.nn.slots import compressed_slots
from tests.support.models import QUERY, RELEASED, formats, outputs
from tests.support.tensors import assert_same_bits


def sliced(folder, load=tf.AutoModelForCausalLM.from_pretrained, **loading):
    # Newer releases share experts out by a setting of its own.
    has_experts = "mixtral" in tf.AutoConfig.from_pretrained(folder).model_type
    sizes = {"ep_size": 2} if has_experts and hasattr(DistributedConfig, "ep_size") else {}
    return load(folder, distributed_config=DistributedConfig(tp_size=2, **sizes), **loading)


def layer_bytes(model):
    return sum(r.nbytes for r in report(model).compressed_layers if "layers" in r.name)


def check(dense_folder, saved):
    whole, dense = hf_sparse.load(saved), sliced(dense_folder)
    config = whole.config.quantization_config
    settings = SparseConfig(config.format, embeddings=config.embeddings)
    for model in (sliced(dense_folder, quantization_config=settings), sliced(saved)):
        layers = [format for name, format in formats(model).items() if "layers" in name]
        assert layers == [format for name, format in formats(whole).items() if "layers" in name]
        share = layer_bytes(model) / layer_bytes(whole)
        assert 0.45 < share < 0.62, share  # Each slice of these tiny layers has its own tables.
        assert_same_bits(outputs(model), outputs(dense))
        for refused in (model.dequantize, lambda m=model: m.save_pretrained(f"{saved}-again")):
            with pytest.raises(RuntimeError, match="under tensor parallelism"):
                refused()


def check_version_1(saved):
    model = sliced(saved)
    with tempfile.TemporaryDirectory() as folder:
        whole = hf_sparse.load(saved, dequantize=True)
        # Only rank 0 saves, so both use its folder.
        torch.distributed.broadcast_object_list(shared := [folder])
        whole.save_pretrained(shared[0])
        torch.distributed.barrier()
        assert_same_bits(outputs(model), outputs(sliced(shared[0])))
        torch.distributed.barrier()
    assert {slot.stored.version for slot in compressed_slots(model).values()} == {2}
    assert {name for name in formats(hf_sparse.load(saved)) if "layers" in name} <= {
        *formats(model)
    }


def check_data_parallel(dense_folder, saved):
    """DDP starts by broadcasting every parameter, which must undo rank 1's zeros."""
    rank, gradients = torch.distributed.get_rank(), []
    dense, model = hf_sparse.load(dense_folder), hf_sparse.load(saved)
    for slot in compressed_slots(model).values() if rank else ():
        for payload in slot.stored.payloads.values():
            payload.data = torch.zeros_like(payload)
    for own in (dense, model):
        tokens = torch.arange(3, 10)[None] + 7 * rank
        parallel = torch.nn.parallel.DistributedDataParallel(own)
        parallel(tokens, labels=tokens).loss.backward()
        gradients.append(own.model.layers[0].input_layernorm.weight.grad)
    assert gradients[0].any()
    assert_same_bits(*gradients)


def check_lora(dense_folder, saved):
    """Each rank has its own tokens, so the adapters agree only if their gradients were shared."""
    tokens, adapters = torch.arange(3, 10)[None] + 7 * torch.distributed.get_rank(), []
    for folder in (dense_folder, saved):
        torch.manual_seed(0)
        model = peft.get_peft_model(
            hf_sparse.load(folder), peft.LoraConfig(target_modules=["q_proj"])
        )
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), 1)
        for _ in range(2):
            optimizer.zero_grad()
            parallel(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
        adapters.append(model.base_model.model.get_submodule(QUERY).lora_B.default.weight.detach())
    torch.distributed.all_gather(of_ranks := [adapters[1].clone() for _ in range(2)], adapters[1])
    assert adapters[0].any()
    for adapter in of_ranks:
        assert_same_bits(adapter, adapters[0])


def main(*folders):
    for dense_folder, saved in zip(folders[::2], folders[1::2], strict=True):
        check(dense_folder, saved)
        check_lora(dense_folder, saved)
        if "experts" not in "".join(formats(hf_sparse.load(saved))):  # Some get no gradient.
            check_data_parallel(dense_folder, saved)
    for name in ("llama", "mixtral"):
        check_version_1(RELEASED / name)
    fused = sliced(folders[1], hf_sparse.load, matmul="fused")
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(hf_sparse.CompressedTensor, "decompress")
        torch.testing.assert_close(outputs(fused), outputs(sliced(folders[0])), rtol=0, atol=0.02)
    with pytest.raises(FormatError, match="cannot prune its own slice"):
        sliced(folders[0], quantization_config=SparseConfig(prune=0.5))
    print(f"rank {torch.distributed.get_rank()} passed")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
