"""Blocks that share state can be calibrated, and a model that cannot be is left as it was."""

import copy

import pytest
import torch
import transformers as tf

from hf_sparse import first_violation, prune
from tests.support.mixtures import windows
from tests.support.models import build
from tests.support.tensors import assert_same_bits


def shared_gemma():
    """Its last two blocks take their keys and values from the first two."""
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    sizes |= {"global_head_dim": 16, "vocab_size_per_layer_input": 96, "sliding_window": 4}
    kinds = ["sliding_attention", "full_attention"] * 2
    config = tf.Gemma4TextConfig(
        **sizes, hidden_size_per_layer_input=16, num_kv_shared_layers=2, layer_types=kinds
    )
    torch.manual_seed(0)
    return tf.Gemma4ForCausalLM(config).eval()


@pytest.mark.parametrize("method", ["wanda", "sparsegpt", "refine"])
def test_gemma_4_with_shared_keys_and_values(method):
    model = shared_gemma().bfloat16()
    result = prune(model, method, "2:4", windows(2, 16), progress=False)
    assert len(result.pruned) == 4 * 9 - 4
    assert not any(first_violation(model.get_submodule(n).weight, "2:4") for n in result.pruned)


@torch.no_grad()
def test_later_blocks_see_each_samples_keys_from_the_pruned_blocks():
    model, dense, seen = shared_gemma(), shared_gemma(), []
    prune(model, "wanda", 0.5, windows(3, 16), progress=False)
    found = model.model.layers[3].self_attn.o_proj.weight
    model.model.layers[3] = dense.model.layers[3]
    layer = model.model.layers[3].self_attn.o_proj
    layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].flatten(0, 1)))
    model(torch.cat(windows(3, 16)))
    scores = layer.weight.abs() * seen[0].norm(dim=0)
    assert torch.equal(found != 0, scores > scores.median(1, keepdim=True).values)


def only_in_bf16(module, args, output):
    if output.dtype != torch.bfloat16:
        raise RuntimeError("this kernel takes only bf16")


def without_gradients(module, args, output):
    return torch.from_numpy(output.float().numpy()).to(output.dtype)


def overflowing(module, args, output):
    return output * float("inf")


@pytest.mark.parametrize(
    ("method", "fault", "message"),
    [
        ("wanda", only_in_bf16, "layers.1 fails.*only bf16.*Nothing was changed"),
        ("refine", without_gradients, 'layers.1 fails.*with gradients.*"sparsegpt"'),
        ("sparsegpt", overflowing, "layers.1.mlp.down_proj hold infinity.*Nothing was changed"),
    ],
)
def test_a_fault_in_the_last_block_is_found_before_the_first_changes(method, fault, message):
    model = build("llama")
    model.model.layers[1].mlp.up_proj.register_forward_hook(fault)
    with pytest.raises(ValueError, match=message):
        prune(model, method, 0.5, windows(2, 8), progress=False)
    for key, tensor in build("llama").state_dict().items():
        assert_same_bits(model.state_dict()[key], tensor)


def test_so_is_a_later_sample_that_only_the_decoder_refuses():
    model, tokens = build("t5"), windows(1, 8)[0]
    samples = [{"input_ids": tokens, "decoder_input_ids": tokens}, {"input_ids": tokens}]
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="input_ids"):
        prune(model, "wanda", 0.5, samples, progress=False)
    for key, tensor in before.items():
        assert_same_bits(model.state_dict()[key], tensor)
