"""Every compressed folder says how to load it, and gives the source's own card back."""

import re
import shlex

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import save_file

import hf_sparse
from tests.support.files import contents
from tests.support.models import outputs
from tests.support.tensors import assert_same_bits

CARD = "\ufeff---\r\nlicense: mit\r\n---\r\n# Café\r\n".encode() + b"\xff"


def card_of(folder):
    return (folder / "README.md").read_text("utf-8")


def load_as_the_card_says(folder, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", card_of(folder), re.DOTALL)
    monkeypatch.chdir(folder)
    exec(code, names := {})
    return names["model"]


@pytest.mark.parametrize("own", [CARD, b"", None], ids=["card", "empty", "none"])
def test_the_section_comes_and_goes(own, dense, run, monkeypatch, tmp_path):
    (dense / "pytorch_model.bin").unlink()
    if own is not None:
        (dense / "README.md").write_bytes(own)
    run("compress", dense, tmp_path / "a")
    run("compress", tmp_path / "a", again := tmp_path / "b", "--format", "fixed12")
    card = card_of(again)
    assert card.count("pip install") == 1 and "lossless" in card and "pruned" not in card
    assert "fixed12" in card and "huffman" not in card
    if own:
        assert card.index("pip install") < card.index("# Café")
        assert ModelCard(card).data.license == "mit"
    run("verify", again, "--against", dense)
    run("decompress", again, tmp_path / "back")
    assert contents(tmp_path / "back") == contents(dense)
    model = load_as_the_card_says(again, monkeypatch)
    assert_same_bits(outputs(model), outputs(hf_sparse.load(dense)))


@pytest.mark.parametrize("project", ["dfloat11", "compressed-tensors"])
def test_pruning_is_told_by_every_later_copy(project, dense, run, monkeypatch, tmp_path):
    run("prune", dense, tmp_path / "a", "--method", "magnitude", "--sparsity", "2:4")
    run("compress", tmp_path / "a", tmp_path / "b")
    run("export", tmp_path / "b", tmp_path / "c", "--to", project)
    run("compress", tmp_path / "c", tmp_path / "e")
    run("export", tmp_path / "c", tmp_path / "f", "--to", project)
    for name in "abcef":
        assert f"A copy of `{dense.name}`" in card_of(tmp_path / name)
        assert "lossless" not in card_of(tmp_path / name)
        assert card_of(tmp_path / name).count("It was pruned to 2:4") == 1
    assert f"pip install {project}" in card_of(tmp_path / "c")
    run("decompress", tmp_path / "c", tmp_path / "d")
    assert not (tmp_path / "d/README.md").exists()
    model = load_as_the_card_says(tmp_path / "c", monkeypatch)
    assert torch.equal(outputs(model), outputs(hf_sparse.load(tmp_path / "a")))


def test_an_edit_to_the_card_is_neither_missed_nor_lost(dense, run, tmp_path):
    run("compress", dense, tmp_path / "without")
    (dense / "README.md").write_bytes(CARD)
    run("compress", dense, tmp_path / "with")
    for name in ("with", "without"):
        (tmp_path / name / "README.md").write_text(card_of(tmp_path / name) + "Mine.\n", "utf-8")
    assert "README.md" in "".join(run("verify", tmp_path / "with", status=1))
    run("decompress", tmp_path / "without", tmp_path / "back")
    assert "Mine." in card_of(tmp_path / "back") and "hf_sparse" not in card_of(tmp_path / "back")


def test_a_folder_that_is_no_model_says_to_decompress_it(run, monkeypatch, tmp_path):
    (source := tmp_path / "source").mkdir()
    for name in ("one", "two"):
        save_file({"weight": torch.randn(64, 64).bfloat16()}, source / f"{name}.safetensors")
    run("compress", source, tmp_path / "small")
    card = card_of(tmp_path / "small")
    assert "| bfloat16 | 2 |" in card and "transformers" not in card.lower()
    (command,) = re.findall(r"```sh\nhf-sparse (.*?)\n```", card)
    monkeypatch.chdir(tmp_path / "small")
    run(*shlex.split(command))
    assert contents(tmp_path / "decompressed") == contents(source)
