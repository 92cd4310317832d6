"""Checkpoints that were written once, and that every later version must still read.

Never write them again. For a new format or layout, add one: python -m tests.test_released NAME
"""

import hashlib
import json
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


def write(name, scratch):
    """`name` is a format with "-" for its punctuation, "experts", or "8-bit"."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 24, "hidden_size": 16, "intermediate_size": 260, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": True}
    experts = {"intermediate_size": 32, "num_local_experts": 2, "num_experts_per_tok": 1}
    config = (
        tf.GptOssConfig(**sizes | experts, head_dim=8)
        if name == "experts"
        else tf.LlamaConfig(**sizes)
    )
    model = tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for slot in weight_slots(model).values():
        slot.weight.data.view(-1)[::2000] = 3e30  # Escapes.
    model.save_pretrained(scratch / "random")
    if name == "8-bit":
        tensors, saved = read_folder(scratch / "random")
        for layer, density in (("up", 1), ("down", 0.4)):
            key = f"model.layers.0.mlp.{layer}_proj.weight"
            shape = tensors[key].shape
            tensors[key] = torch.randint(1, 99, shape).char() * (torch.rand(shape) < density)
            tensors[f"{key}_scale"] = torch.rand(shape[0], 1).bfloat16()
            tensors[f"{key}_zero_point"] = torch.randint(-3, 3, (shape[0], 1)).char()
        weights = {"num_bits": 8, "type": "int", "strategy": "channel", "symmetric": False}
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        saved["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "config_groups": groups,
        }
        model = hf_sparse.load(write_folder(scratch / "random", tensors, saved))
    else:
        format = next(
            (f for f in PRUNING if f.replace(":", "-").replace("+", "-") == name), "huffman"
        )
        model = load_compressed(
            scratch / "random", format=format, prune=PRUNING[format], embeddings=True
        )
    model.save_pretrained(FOLDER / name)
    (FOLDER / name / "generation_config.json").unlink()
    HASHES[name] = digest(model)


if __name__ == "__main__":
    for new in sys.argv[1:]:
        assert new not in HASHES, f"{new} is written already"
        with tempfile.TemporaryDirectory() as temporary:
            write(new, Path(temporary))
    (FOLDER / "hashes.json").write_text(json.dumps(HASHES, indent=2) + "\n")
