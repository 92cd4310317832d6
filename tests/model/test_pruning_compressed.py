"""Pruning a compressed model gives the weights that pruning the dense one does."""

import pytest
import torch

import hf_sparse
from hf_sparse import SparseConfig, compress_model, prune
from hf_sparse.formats import Quantized, compress_quantized
from hf_sparse.nn.slots import compressed_slots
from hf_sparse.pruning.methods import METHODS
from tests.support.mixtures import build_mixture, windows
from tests.support.models import QUERY, build, load_compressed
from tests.support.tensors import assert_same_bits


def assert_same_values(model, expected):
    found = model.dequantize().state_dict()
    for key, tensor in expected.state_dict().items():
        assert_same_bits(found[key], tensor)


@pytest.mark.parametrize("method", METHODS)
def test_it_stays_compressed_shrinks_and_saves(method, checkpoint, tmp_path):
    model = load_compressed(checkpoint("tied_llama"), embeddings=True)
    expected, before = hf_sparse.load(checkpoint("tied_llama")), compressed_slots(model)
    formats = {key: slot.stored.format for key, slot in before.items()}
    for own in (model, expected):
        prune(own, method, "2:4", windows(2), ignore=QUERY, progress=False)
    after = {key: slot.stored.format for key, slot in compressed_slots(model).items()}
    changed = {key for key in formats if after[key] != formats[key]}
    assert len(changed) == 13 and all(after[key].startswith("2:4") for key in changed)
    model.save_pretrained(tmp_path)
    loaded = hf_sparse.load(tmp_path)
    assert loaded.config.quantization_config.prune == "2:4"
    assert_same_values(loaded, expected)


@pytest.mark.parametrize("name", ["gpt2", "gpt_oss", "llama4"])
def test_transposed_weights_and_experts(name):
    make = build if name == "gpt2" else build_mixture
    model, expected = compress_model(make(name, torch.bfloat16)), make(name, torch.bfloat16)
    names = list(compressed_slots(model))
    reports = [prune(m, "sparsegpt", 0.5, windows(2), progress=False) for m in (model, expected)]
    assert reports[0] == reports[1] and list(compressed_slots(model)) == names
    assert_same_values(model, expected)


def test_only_one_block_is_dense_at_a_time_and_a_failure_leaves_none():
    model, counts = compress_model(build("llama"), SparseConfig()), []
    model.model.layers[1].post_attention_layernorm.weight.data[3] = float("inf")
    for block in model.model.layers:
        block.mlp.register_forward_hook(lambda *_: counts.append(len(compressed_slots(model))))
    with pytest.raises(ValueError, match="infinity or NaN.*Nothing was changed"):
        prune(model, "wanda", 0.5, windows(1), progress=False)
    assert min(counts) == 7 and len(compressed_slots(model)) == 14
    assert_same_bits(*(own.get_submodule(QUERY).weight + 0 for own in (model, build("llama"))))


@pytest.mark.parametrize("saved_by", ["compress", "save_pretrained"])
def test_the_command(saved_by, run, tmp_path):
    expected = build_mixture("mixtral", torch.bfloat16)
    expected.save_pretrained(tmp_path / "dense")
    if saved_by == "compress":
        run("compress", tmp_path / "dense", tmp_path / "small")
    else:
        load_compressed(tmp_path / "dense").save_pretrained(tmp_path / "small")
    flags = ["--method", "magnitude", "--sparsity", "2:4", "--ignore", "re:.*w2"]
    run("prune", tmp_path / "small", tmp_path / "out", *flags)
    prune(expected, "magnitude", "2:4", ignore="re:.*down_proj", progress=False)
    assert_same_values(hf_sparse.load(tmp_path / "out"), expected)


def test_a_model_with_8_bit_codes_is_refused_before_anything_changes():
    model = compress_model(build("llama"))
    slot = compressed_slots(model)["model.layers.1.mlp.up_proj.weight"]
    codes = torch.randint(-9, 9, slot.weight.shape, dtype=torch.int8)
    scales = torch.ones(len(codes), 1, dtype=torch.bfloat16)
    slot.replace(compress_quantized(Quantized(codes, scales, None, (1, 64)), "auto"))
    with pytest.raises(ValueError, match="up_proj holds 8-bit codes.*dequantize"):
        prune(model, "magnitude", 0.5, progress=False)
    assert_same_bits(*(own.get_submodule(QUERY).weight + 0 for own in (model, build("llama"))))
    prune(model, "wanda", 0.5, windows(1), ignore="re:.*1.mlp.up_proj", progress=False)
    assert slot.stored.scaling is not None and torch.equal(slot.weight + 0, codes.bfloat16())
