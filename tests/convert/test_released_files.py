"""Checkpoints of files that were written once. Every later version must give their originals back.

Never write them again. For a new version of the record or of the listing, add a maker here, and run

    python -m tests.convert.test_released_files NAME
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
from hf_sparse.cli.main import main
from tests.support.files import contents, entry_of, write_by_hand
from tests.support.models import RELEASED, formats, outputs
from tests.support.tensors import assert_same_bits, normal

FOLDER = RELEASED / "of-files"
ORIGINALS = json.loads((FOLDER / "originals.json").read_text())


def hashes(path):
    files = contents(path) if path.is_dir() else {path.name: path.read_bytes()}
    return {name: hashlib.sha256(data).hexdigest() for name, data in sorted(files.items())}


@pytest.mark.parametrize("name", ORIGINALS)
def test_it_still_gives_back_its_original(name, run, tmp_path):
    assert json.loads(run("verify", FOLDER / name, "--json").out)["ok"]
    run("decompress", FOLDER / name, tmp_path / name)
    assert hashes(tmp_path / name) == ORIGINALS[name]


@pytest.mark.parametrize("place", [{}, {"variant": "other"}, {"subfolder": "draft"}], ids=str)
def test_it_still_loads_as_its_original_does(place, run, tmp_path):
    run("decompress", FOLDER / "mixtral", tmp_path / "dense")
    model = hf_sparse.load(FOLDER / "mixtral", **place)
    assert formats(model)
    assert_same_bits(outputs(model), outputs(hf_sparse.load(tmp_path / "dense", **place)))


def folder_of_models(path):
    """It has shards, weights that are merged, a variant, and a model with transposed weights."""
    sizes = {"vocab_size": 24, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    draft = tf.GPT2Config(vocab_size=24, n_positions=8, n_embd=32, n_layer=1, n_head=2)
    for options in ({"max_shard_size": "20KB"}, {"variant": "other"}):
        tf.MixtralForCausalLM(tf.MixtralConfig(**sizes)).bfloat16().save_pretrained(path, **options)
    tf.GPT2LMHeadModel(draft).bfloat16().save_pretrained(path / "draft")
    (path / "README.md").write_bytes("A tiny random model.\r\nÉté".encode())


def lone_file(path):
    tensors = {"fc.weight": normal((48, 64)), "conv.weight": normal((32, 16, 3, 3))}
    tensors |= {"norm.weight": torch.rand(5), "steps": torch.tensor(7)}
    write_by_hand(path, {name: entry_of(tensor) for name, tensor in tensors.items()}, indent=1)


MAKERS = {"mixtral": folder_of_models, "lone.safetensors": lone_file}

if __name__ == "__main__":
    for new in sys.argv[1:]:
        assert new not in ORIGINALS, f"{new} is written already"
        with tempfile.TemporaryDirectory() as temporary:
            torch.manual_seed(0)
            MAKERS[new](source := Path(temporary, new))
            assert main(["compress", str(source), str(FOLDER / new)]) == 0
            ORIGINALS[new] = hashes(source)
    (FOLDER / "originals.json").write_text(json.dumps(ORIGINALS, indent=2) + "\n")
