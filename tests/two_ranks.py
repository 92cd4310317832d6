"""Run under torchrun, with pairs of a dense and a compressed folder. Each rank checks itself."""

import sys

import pytest
import torch
import transformers as tf
from transformers.distributed import DistributedConfig

import hf_sparse
from hf_sparse import FormatError, SparseConfig, report
from tests.models import formats, outputs
from tests.tensors import assert_same_bits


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


def main(*folders):
    for dense_folder, saved in zip(folders[::2], folders[1::2], strict=True):
        check(dense_folder, saved)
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
