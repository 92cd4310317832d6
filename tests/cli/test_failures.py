"""An error that nobody foresaw still says what it was, and what was being done."""

import re

import pytest
import torch

from hf_sparse.convert import inspect
from tests.support.foreign import read_folder, write_folder

FAULTS = {
    "StopIteration in ": lambda *_, **__: next(iter([])),
    "KeyError in .*: there is no 'hidden_size'": lambda *_, **__: {}["hidden_size"],
    "MemoryError in .*Free some memory": lambda *_, **__: bytearray(1 << 62),
    "ValueError in .*: invalid literal": lambda *_, **__: int("w"),
}


@pytest.mark.parametrize("told", FAULTS)
def test_an_unforeseen_error_has_its_kind_and_the_task(told, fails, monkeypatch, tmp_path):
    monkeypatch.setattr(inspect, "inspect", FAULTS[told])
    line = fails("inspect", tmp_path)
    assert re.search(f"`inspect {re.escape(str(tmp_path))}` failed with {told}", line)
    assert line.endswith("--traceback shows more.")


def test_pruning_names_a_weight_that_is_no_matrix(checkpoint, fails, tmp_path):
    tensors, config = read_folder(checkpoint())
    tensors["model.layers.0.mlp.up_proj.weight"] = torch.ones((), dtype=torch.bfloat16)
    source = write_folder(tmp_path / "dense", tensors, config)
    line = fails("compress", source, tmp_path / "out", "--prune", "0.5")
    assert "up_proj.weight has the shape []" in line


def test_our_own_refusal_is_printed_as_it_is(fails, tmp_path):
    assert fails("inspect", tmp_path, "--revision", "v1") == (
        f"hf-sparse: error: {tmp_path} is on this disk, and has no revisions. Leave out --revision."
    )
