"""The ways in which Transformers would hand over a wrong weight and raise nothing."""

import re
import shutil

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import hf_sparse
from hf_sparse import CheckpointError, SparseConfig
from tests.support.marks import MAY_GROW
from tests.support.models import (
    QUERY,
    ROOT,
    edit_config,
    edit_tensors,
    formats,
    load_compressed,
    model_class,
    outputs,
)
from tests.support.tensors import assert_same_bits


@pytest.fixture
def saved(checkpoint, tmp_path):
    load_compressed(checkpoint()).save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


def test_the_guard_tensors_stop_a_load_that_has_another_config(saved, checkpoint):
    with pytest.raises(RuntimeError, match="mismatched_sizes"):
        tf.LlamaForCausalLM.from_pretrained(saved, config=str(checkpoint()))


def drop(prefix):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if key.startswith(prefix)]


def change(part, function):
    key = f"{QUERY}.weight_{part}"
    return lambda tensors: tensors.update({key: function(tensors[key]).contiguous()})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop(QUERY), "If it was tied"),
        (drop(f"{QUERY}.weight_data"), "lacks data"),
        (change("raw", lambda raw: raw[1:]), r"raw is int32\[63, 16\], where int32\[64, 16\]"),
        (change("data", lambda data: data[:3]), "data is"),
        (change("data", lambda data: data.int()), "data is int32"),
    ],
)
def test_missing_or_misshapen_payloads_raise(damage, message, saved):
    edit_tensors(saved, damage)
    with pytest.raises(CheckpointError, match=f"{QUERY}.*{message}.*again"):
        tf.AutoModelForCausalLM.from_pretrained(saved)


def in_manifest(function):
    return lambda config: function(config["quantization_config"]["manifest"])


def in_entry(**values):
    return in_manifest(lambda manifest: manifest["weights"][f"{QUERY}.weight"].update(values))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (in_manifest(lambda m: m["weights"].pop(f"{QUERY}.weight")), "manifest does not list"),
        (in_manifest(lambda m: m.update(version=2)), "version 2.*Upgrade"),
        (in_manifest(lambda m: m.pop("weights")), "manifest in config.json is damaged"),
        (in_entry(version=3), f"{QUERY}.weight in config.json has version 3.*Upgrade"),
        (in_entry(version=1), "lacks codes"),
        (in_entry(format="zip"), "unknown format 'zip' in config.json. Upgrade"),
        (in_entry(dtype="float64"), "huffman cannot hold float64"),
        (in_entry(dtype="float16"), "fails its checksum"),
        (in_entry(dtype="zeros"), "damaged"),
        (lambda config: config["quantization_config"].pop("manifest"), "no manifest"),
        (lambda config: config.update(intermediate_size=128), "config.json asks for"),
    ],
)
def test_a_config_that_disagrees_with_the_files_raises(damage, message, saved):
    edit_config(saved, damage)
    with pytest.raises(CheckpointError, match=message):
        tf.AutoModelForCausalLM.from_pretrained(saved)


@pytest.mark.parametrize("name", [f"{QUERY}.weight", "model.norm.weight"])
def test_a_wrong_shape_raises_when_compressing(name, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "dense")
    edit_tensors(folder, lambda tensors: tensors.update({name: tensors[name][:1].clone()}))
    with pytest.raises(
        (CheckpointError, RuntimeError), match="config.json asks for|mismatched_sizes"
    ):
        load_compressed(folder)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("cls", [tf.AutoModelForCausalLM, tf.AutoModel])
@MAY_GROW
def test_reloading_in_another_dtype_converts_values_not_bits(cls, dtype, checkpoint, tmp_path):
    source = checkpoint("llama", torch.float16)
    model = load_compressed(source, format="bitmask")
    model.save_pretrained(tmp_path)
    reloaded = cls.from_pretrained(tmp_path, dtype=dtype)
    assert {layer.dtype for layer in hf_sparse.report(reloaded).compressed_layers} == {"float16"}
    assert_same_bits(outputs(reloaded), outputs(cls.from_pretrained(source, dtype=dtype)))


@MAY_GROW
def test_t5_sees_a_float_weight_in_the_dtype_it_keeps(checkpoint, tmp_path):
    """It casts activations to `wo.weight.dtype`, and keeps `wo` in float32 under float16."""
    source, cls, half = checkpoint("t5", torch.float32), model_class("t5"), {"dtype": torch.float16}
    model = load_compressed(source, cls, half, format="bitmask")
    model.save_pretrained(tmp_path)
    for candidate in (model, cls.from_pretrained(tmp_path, **half)):
        layers = candidate.encoder.block[0].layer[1].DenseReluDense
        assert (layers.wi.weight.dtype, layers.wo.weight.dtype) == (torch.float16, torch.float32)
        assert_same_bits(outputs(candidate), outputs(cls.from_pretrained(source, **half)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@MAY_GROW
def test_converted_weights_are_neither_cast_nor_converted_back(dtype, checkpoint, tmp_path):
    source, cls = checkpoint("nomic_bert", dtype), model_class("nomic_bert")
    assert any("Wqkv" in key for key in load_file(source / "model.safetensors"))
    load_compressed(source, cls, format="bitmask").save_pretrained(tmp_path)
    assert not any("Wqkv" in key for key in load_file(tmp_path / "model.safetensors"))
    dense, reloaded = cls.from_pretrained(source), cls.from_pretrained(tmp_path)
    assert len(formats(reloaded)) == 14
    for name in formats(reloaded):
        stored = reloaded.get_submodule(name).compressed.decompress()
        assert_same_bits(stored, dense.get_submodule(name).weight + 0.0)


def test_a_model_pruned_by_multiplying_is_recognised(checkpoint, tmp_path):
    dense = hf_sparse.load(checkpoint())
    dense.get_submodule(QUERY).weight.data *= torch.tensor([0, 1, 1, 0] * 16)
    dense.save_pretrained(tmp_path)
    model = load_compressed(tmp_path)
    assert formats(model)[QUERY] == "2:4+huffman"
    assert torch.equal(outputs(model), outputs(dense))


def test_load_refuses_new_settings_but_takes_a_matmul(saved, tmp_path):
    config = SparseConfig(matmul="fused", prune=0.9)
    with pytest.raises(ValueError, match="already compressed, so prune=0.9 cannot apply"):
        hf_sparse.load(saved, quantization_config=config)
    model = hf_sparse.load(saved, matmul="fused")
    assert model.get_submodule(QUERY).matmul == "fused"
    model.save_pretrained(tmp_path / "again")
    assert "matmul" not in (tmp_path / "again/config.json").read_text()


def test_disk_offload_of_a_saved_model_is_right_on_the_versions_we_allow(
    saved, checkpoint, tmp_path
):
    floor = re.search(r'"transformers>=5\.(\d+)"', (ROOT / "pyproject.toml").read_text())
    assert int(floor[1]) >= 17
    places = dict.fromkeys(
        ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu"
    )
    places["model.layers"] = "disk"
    model = hf_sparse.load(saved, device_map=places, offload_folder=tmp_path / "offload")
    assert model.get_submodule(QUERY).compressed.device.type == "meta"
    assert_same_bits(outputs(model), outputs(hf_sparse.load(checkpoint())))
    with pytest.raises(RuntimeError, match="offloaded model cannot be dequantized"):
        model.dequantize()


def test_save_pretrained_honours_a_state_dict(saved, tmp_path):
    model = hf_sparse.load(saved)
    state = {**model.state_dict(), "model.norm.weight": torch.full((64,), 3.0).bfloat16()}
    model.save_pretrained(tmp_path / "edited", state_dict=state)
    assert hf_sparse.load(tmp_path / "edited").model.norm.weight.eq(3).all()


def test_a_dense_model_that_holds_a_compressed_one_reloads(checkpoint, tmp_path):
    parent = hf_sparse.load(checkpoint())
    parent.model = load_compressed(checkpoint(), tf.AutoModel)
    parent.load_state_dict(parent.state_dict())
    parent.save_pretrained(tmp_path)
    assert_same_bits(outputs(hf_sparse.load(tmp_path)), outputs(parent))


def test_load_state_dict_takes_our_files_and_dense_ones(saved, checkpoint):
    model = hf_sparse.load(saved)
    model.load_state_dict(load_file(saved / "model.safetensors"))
    model.get_submodule(QUERY).weight.data.zero_()
    model.load_state_dict(load_file(checkpoint() / "model.safetensors"))
    assert_same_bits(outputs(model), outputs(hf_sparse.load(checkpoint())))
