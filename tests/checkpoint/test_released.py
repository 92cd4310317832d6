"""Checkpoints that were written once, and that every later version must still read.

Never write them again. For a new format or layout, add one:

    python -m tests.checkpoint.test_released NAME

The names of those from version 2 on begin with their version, as in "v2-huffman".
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import transformers as tf

import hf_sparse
from hf_sparse.formats import LAYOUTS
from hf_sparse.formats.huffman.layout import last_bits_of, raw_bits_of, stored_dtype_of
from hf_sparse.kernels.narrowing import narrower_dtypes
from hf_sparse.nn.slots import weight_slots
from tests.support.foreign import read_folder, write_folder
from tests.support.frozen import HASHES, digest, saved_weights
from tests.support.models import PRUNING, RELEASED, load_compressed
from tests.support.tensors import NARROWINGS, plan_of, sections_of


@pytest.mark.parametrize("name", HASHES)
def test_it_still_decodes_to_the_same_weights(name, device):
    assert digest(hf_sparse.load(RELEASED / name, device_map=device)) == HASHES[name]


def in_version(version):
    weights = (weight for name in HASHES for weight in saved_weights(RELEASED / name).values())
    return [weight for weight in weights if weight.version == version]


def test_every_layout_has_one():
    versions = {version for _, version in LAYOUTS}
    assert {(t.format, v) for v in versions for t in in_version(v)} == set(LAYOUTS)
    for version in versions:
        dtypes = {t.unscaled().dtype for t in in_version(version)}
        assert dtypes >= {*CODES.values(), torch.half, torch.float}


def test_they_hold_the_rarer_parts_of_version_1():
    sizes = {(t.format, part, p.numel()) for t in in_version(1) for part, p in t.payloads.items()}
    several = {(format, part) for format, part, size in sizes if size > 1}
    for format, prefix in (("huffman", ""), ("bitmask+huffman", "values_")):
        assert {(format, f"{prefix}escapes"), (format, f"{prefix}bases")} <= several
    assert {("huffman", "table", 128), ("huffman", "table", 256)} <= sizes


def test_they_hold_the_rarer_parts_of_version_2():
    stored = in_version(2)
    coded = [t for t in stored if t.format.endswith("huffman")]
    assert {last_bits_of(plan_of(t)) for t in coded} == {4, 8}
    assert {t.payloads["raw"].shape[1] for t in coded if "+" in t.format} == {56, 64, 88, 192}
    plans = [plan_of(t) for t in coded if t.format == "huffman"]
    assert set(map(raw_bits_of, plans)) == {4, 8, 11, 24}
    assert {(plan.matrix.dtype, stored_dtype_of(plan)) for plan in plans} >= set(NARROWINGS)
    assert any(sections_of(t)["tier_bases"].shape[1] > 1 for t in coded)
    escaping = {t.format for t in stored if sections_of(t).get("escape_starts", [0])[-1]}
    assert escaping == {"huffman", "fixed12", "bitmask+huffman", "2:4+huffman"}
    assert {t.scaling.has_zero_point for t in stored if t.scaling} == {False, True}


CODES = {"8-bit": torch.int8, "fp8": torch.float8_e4m3fn}
SIZES = {"vocab_size": 24, "hidden_size": 16, "intermediate_size": 260, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": True}


def random_model(config, dtype=torch.bfloat16):
    return tf.AutoModelForCausalLM.from_config(config, dtype=dtype)


def in_one_format(name, folder):
    experts = {"intermediate_size": 32, "num_local_experts": 2, "num_experts_per_tok": 1}
    model = random_model(
        tf.GptOssConfig(**SIZES | experts, head_dim=8)
        if name == "experts"
        else tf.LlamaConfig(**SIZES)
    )
    for slot in weight_slots(model).values():
        slot.weight.data.view(-1)[::2000] = 3e30
    model.save_pretrained(folder)
    format = next((f for f in PRUNING if re.sub("[:+]", "-", f) == name), "huffman")
    return load_compressed(folder, format=format, prune=PRUNING[format], embeddings=True)


def with_escapes(name, folder):
    model = random_model(tf.LlamaConfig(**SIZES | {"intermediate_size": 1100}))
    mlp = model.model.layers[0].mlp
    mlp.gate_proj.weight.data *= 2.0 ** torch.randint(-30, 30, (1100, 16))
    mlp.up_proj.weight.data[5, 5] = mlp.down_proj.weight.data[5, 5] = 3e30
    mlp.down_proj.weight.data[:, ::2] = 0
    model.save_pretrained(folder)
    return load_compressed(folder, format="huffman", overrides={"re:.*down": "bitmask+huffman"})


def with_conv1d(name, folder):
    config = tf.GPT2Config(vocab_size=24, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    random_model(config, getattr(torch, name.removeprefix("conv1d-"))).save_pretrained(folder)
    return load_compressed(folder, format="2:4", prune="2:4", overrides={"re:.*mlp": "bitmask"})


def with_codes(name, folder):
    random_model(tf.LlamaConfig(**SIZES)).save_pretrained(folder)
    (tensors, saved), is_int = read_folder(folder), name == "8-bit"
    for layer, density in (("up", 1), ("down", 0.4)):
        key = f"model.layers.0.mlp.{layer}_proj.weight"
        shape = tensors[key].shape
        tensors[key] = (torch.randint(1, 99, shape) * (torch.rand(shape) < density)).to(CODES[name])
        tensors[f"{key}_scale"] = torch.rand(shape[0], 1).bfloat16()
        if is_int:
            tensors[f"{key}_zero_point"] = torch.randint(-3, 3, (shape[0], 1)).char()
    weights = {"num_bits": 8, "type": "int" if is_int else "float", "strategy": "channel"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights | {"symmetric": not is_int}}}
    saved["quantization_config"] = {"quant_method": "compressed-tensors", "config_groups": groups}
    return hf_sparse.load(write_folder(folder, tensors, saved))


def with_tiles(name, folder):
    sizes = {"vocab_size": 4200, "intermediate_size": 64}
    model = random_model(tf.LlamaConfig(**SIZES | sizes))
    outliers = model.model.embed_tokens.weight.data.view(-1)[::2000]
    outliers.copy_(2.0 ** torch.arange(len(outliers)))  # Too many exponents to have a code each.
    up = model.model.layers[0].mlp.up_proj.weight.data
    up.copy_((torch.rand(up.shape) + 1) * torch.randint(-1, 2, up.shape))  # It has 7 raw bits.
    model.save_pretrained(folder)
    return load_compressed(folder, embeddings=True)


def with_narrower_types(name, folder):
    """Each of the first layers has the values of a narrower dtype, and the last two their own."""
    dtype = getattr(torch, name)
    sizes = {"hidden_size": 32, "intermediate_size": 36}
    model = random_model(tf.LlamaConfig(**SIZES | sizes), dtype)
    layers = [own.weight.data for own in model.model.modules() if isinstance(own, torch.nn.Linear)]
    for weight, narrow in zip(layers, narrower_dtypes(dtype), strict=False):
        weight.copy_(weight.to(narrow))
    layers[-2].view(-1)[:16] = -1.75 * 2.0 ** torch.arange(16)  # Some of these escape.
    layers[-1][:, ::2] = 0
    model.save_pretrained(folder)
    return load_compressed(folder, format="huffman", overrides={"re:.*down": "2:4+huffman"})


def with_finite_outputs(name, folder):
    """The others' outliers overflow, so that their outputs tell little."""
    sizes = SIZES | {"hidden_size": 32, "intermediate_size": 48}
    random_model(
        tf.MixtralConfig(**sizes, num_local_experts=2, num_experts_per_tok=1)
        if name == "mixtral"
        else tf.LlamaConfig(**sizes | {"num_hidden_layers": 2, "tie_word_embeddings": False})
    ).save_pretrained(folder)
    return load_compressed(folder, format="huffman", embeddings=True)


def with_compressed_parts(name, folder):
    sizes = SIZES | {"hidden_size": 32, "intermediate_size": 48, "max_position_embeddings": 8}
    tf.BertForMaskedLM(tf.BertConfig(**sizes)).bfloat16().save_pretrained(folder)
    decoding = dict.fromkeys(("is_decoder", "add_cross_attention"), True)
    return tf.EncoderDecoderModel(
        encoder=load_compressed(folder, tf.BertModel, format="fixed12"),
        decoder=load_compressed(folder, tf.BertLMHeadModel, decoding, format="huffman"),
    )


MAKERS = {"escapes": with_escapes, "conv1d-float16": with_conv1d, "conv1d-float32": with_conv1d}
MAKERS |= dict.fromkeys(CODES, with_codes) | {"tiles": with_tiles, "nested": with_compressed_parts}
MAKERS |= dict.fromkeys(("llama", "mixtral"), with_finite_outputs)
MAKERS |= dict.fromkeys(("float32", "float16", "bfloat16"), with_narrower_types)


def write(name, scratch):
    """After its version, `name` is a format with "-" for punctuation, "experts", or in MAKERS."""
    torch.manual_seed(0)
    kind = re.sub(r"^v\d+-", "", name)
    model = MAKERS.get(kind, in_one_format)(kind, scratch / "random")
    model.save_pretrained(RELEASED / name, max_shard_size="40KB")
    (RELEASED / name / "generation_config.json").unlink()
    HASHES[name] = digest(model)


if __name__ == "__main__":
    for new in sys.argv[1:]:
        assert new not in HASHES, f"{new} is written already"
        with tempfile.TemporaryDirectory() as temporary:
            write(new, Path(temporary))
    (RELEASED / "hashes.json").write_text(json.dumps(HASHES, indent=2) + "\n")
