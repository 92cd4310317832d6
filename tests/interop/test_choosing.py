"""A quantized checkpoint that holds nothing sparse goes to Transformers, unless we can read it."""

import pytest
import torch
import transformers as tf

import hf_sparse
from hf_sparse import CheckpointError
from hf_sparse.convert.source import Source
from tests.support.foreign import read_folder, sparse_parts, write_folder
from tests.support.models import QUERY, formats, outputs
from tests.support.tensors import assert_same_bits

pytest.importorskip("compressed_tensors")

LEFTOVER = {"format": "dense", "sparsity_structure": "unstructured"}


def four_bit(codes):
    words = ((codes.long() + 8).unflatten(1, (-1, 8)) * 16 ** torch.arange(8)).sum(2)
    return {"weight_packed": words.int(), "weight_shape": torch.tensor(codes.shape)}


STORAGE = {
    "pack-quantized": four_bit,
    "int-quantized": lambda codes: {"weight": codes},
    "dense": lambda codes: {"weight": codes.bfloat16() / 64, "weight_zero_point": codes[:, :1] * 0},
}


def quantized(folder, format, **settings):
    tensors, config = read_folder(folder)
    for key in [key for key in tensors if key.endswith("proj.weight")]:
        codes = torch.randint(-8, 8, tensors.pop(key).shape, dtype=torch.int8)
        scale = torch.full((len(codes), 1), 1 / 64, dtype=torch.bfloat16)
        parts = STORAGE[format](codes) | {"weight_scale": scale}
        tensors |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
    weights = {"num_bits": 8 if format == "int-quantized" else 4, "strategy": "channel"}
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "frozen" if format == "dense" else "compressed",
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
        "sparsity_config": LEFTOVER,
        **settings,
    }
    return tensors, config


@pytest.mark.parametrize("format", ["pack-quantized", "dense"])
def test_a_leftover_sparsity_config_changes_nothing(format, checkpoint, run, tmp_path):
    folder = write_folder(tmp_path / "q", *quantized(checkpoint(), format))
    expected = outputs(tf.AutoModelForCausalLM.from_pretrained(folder))
    assert_same_bits(outputs(hf_sparse.load(folder)), expected)
    assert QUERY in run("inspect", folder).out
    run("compress", folder, tmp_path / "small")
    run("decompress", tmp_path / "small", tmp_path / "back")
    for file in folder.iterdir():
        assert (tmp_path / "back" / file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize("status", ["compressed", "frozen"])
def test_8_bit_weights_are_still_ours(status, checkpoint, tmp_path):
    tensors, config = quantized(checkpoint(), "int-quantized", quantization_status=status)
    assert QUERY in formats(hf_sparse.load(write_folder(tmp_path, tensors, config)))


@pytest.mark.parametrize(
    "more",
    [
        {f"{QUERY}.weight_g_idx": torch.arange(64)},
        {f"{QUERY}.weight_scale": torch.ones(64, 1, dtype=torch.uint8)},
        {"experts": torch.ones(2, 4, 4, dtype=torch.int8), "experts_scale": torch.ones(2)},
    ],
)
def test_8_bit_weights_that_we_cannot_read_are_theirs(more, checkpoint, tmp_path):
    tensors, config = quantized(checkpoint(), "int-quantized")
    assert Source(str(write_folder(tmp_path, tensors | more, config))).foreign is None
    tensors |= sparse_parts("lm_head", tensors.pop("lm_head.weight"))
    assert Source(str(write_folder(tmp_path, tensors | more, config))).foreign


def test_a_quantized_cache_alone_is_theirs(checkpoint, tmp_path):
    tensors, config = read_folder(checkpoint())
    settings = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}
    tensors["model.layers.0.self_attn.k_scale"] = torch.ones(1)
    write_folder(tmp_path, tensors, config | {"quantization_config": settings})
    assert Source(str(tmp_path)).foreign is None


def test_a_sparse_format_that_no_tensor_has_changes_nothing(checkpoint, tmp_path):
    unused = {"format": "sparse-24-bitmask", "targets": []}
    write_folder(tmp_path, *quantized(checkpoint(), "pack-quantized", sparsity_config=unused))
    assert Source(str(tmp_path)).foreign is None


def test_settings_that_transformers_would_not_find_are_refused(checkpoint, tmp_path):
    tensors, config = quantized(checkpoint(), "pack-quantized")
    config["compression_config"] = config.pop("quantization_config")
    with pytest.raises(CheckpointError, match='move them to "quantization_config"'):
        hf_sparse.load(write_folder(tmp_path, tensors, config))
