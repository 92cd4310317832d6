"""Checkpoints that were written once, and that every later version must still read.

Never write them again. For a new format or layout, add one: python -m tests.test_released NAME
"""

import hashlib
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
from hf_sparse.nn.slots import compressed_slots, weight_slots
from tests.foreign import read_folder, write_folder
from tests.models import PRUNING, load_compressed

FOLDER = Path(__file__).with_name("released")
HASHES = json.loads((FOLDER / "hashes.json").read_text())


def digest(model):
    weights = {name: p for name, p in model.named_parameters() if p.is_floating_point()}
    weights |= {name: slot.weight for name, slot in weight_slots(model).items()}
    data = (weights[name].detach().clone().cpu().view(torch.uint8) for name in sorted(weights))
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in data)).hexdigest()


@pytest.mark.parametrize("name", HASHES)
def test_it_still_decodes_to_the_same_weights(name, device):
    assert digest(hf_sparse.load(FOLDER / name, device_map=device)) == HASHES[name]


def test_every_layout_has_one():
    slots = (
        slot for name in HASHES for slot in compressed_slots(hf_sparse.load(FOLDER / name)).values()
    )
    assert {slot.stored.format for slot in slots} == set(LAYOUTS)


def test_they_hold_the_rarer_parts_of_the_layouts():
    stored = [
        slot.stored
        for name in HASHES
        for slot in compressed_slots(hf_sparse.load(FOLDER / name)).values()
    ]
    sizes = {(t.format, part, p.numel()) for t in stored for part, p in t.payloads.items()}
    several = {(format, part) for format, part, size in sizes if size > 1}
    for format, prefix in (("huffman", ""), ("bitmask+huffman", "values_")):
        assert {(format, f"{prefix}escapes"), (format, f"{prefix}bases")} <= several
    assert {("huffman", "table", 128), ("huffman", "table", 256)} <= sizes
    assert {t.unscaled().dtype for t in stored} >= {*CODES.values(), torch.half, torch.float}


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


MAKERS = {"escapes": with_escapes, "conv1d-float16": with_conv1d, "conv1d-float32": with_conv1d}
MAKERS |= dict.fromkeys(CODES, with_codes)


def write(name, scratch):
    """`name` is a format with "-" for its punctuation, "experts", or one of MAKERS."""
    torch.manual_seed(0)
    model = MAKERS.get(name, in_one_format)(name, scratch / "random")
    model.save_pretrained(FOLDER / name, max_shard_size="40KB")
    (FOLDER / name / "generation_config.json").unlink()
    HASHES[name] = digest(model)


if __name__ == "__main__":
    for new in sys.argv[1:]:
        assert new not in HASHES, f"{new} is written already"
        with tempfile.TemporaryDirectory() as temporary:
            write(new, Path(temporary))
    (FOLDER / "hashes.json").write_text(json.dumps(HASHES, indent=2) + "\n")
