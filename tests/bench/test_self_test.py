"""`hf-sparse self-test`: it passes on sound kernels, and finds ones that are broken on purpose."""

import itertools
import json
import os

import pytest
import torch

from hf_sparse.bench.self_test import suite
from hf_sparse.bench.self_test.trials import Wrong, repeat
from hf_sparse.bits.views import as_bits
from hf_sparse.formats import FORMATS
from hf_sparse.nn.binding import Binding

SMALL = ["self-test", "--small", "--device", "cpu", "--repeats", "2"]
KERNELS = {"decode", "select", "exact", "fused", "experts"}


def failed(report):
    return {own["check"] for own in report["checks"] if own["status"] == "failed"}


def test_every_format_passes(run, monkeypatch):
    monkeypatch.delenv("HF_SPARSE_SELF_TEST", raising=False)
    report = json.loads(run(*SMALL, "--json").out)
    assert report["passed"] and {own["status"] for own in report["checks"]} == {"passed"}
    done = {(own["format"], own["check"]) for own in report["checks"]}
    assert done == set(itertools.product(FORMATS, KERNELS | {"model"}))
    pairs = {
        (own["dtype"], own["stored_dtype"])
        for own in report["checks"]
        if own["format"] == "huffman"
    }
    assert len(pairs) == 10 and ("float32", "float16") in pairs
    assert {"device", "hf_sparse", "torch", "triton", "numba", "python"} <= set(report["machine"])
    assert "HF_SPARSE_SELF_TEST" not in os.environ


def test_one_wrong_bit_is_located_and_the_other_checks_go_on(run, monkeypatch):
    decode = FORMATS["fixed12"].decode

    def broken(payloads, out, runs=None):
        decode(payloads, out, runs)
        if runs is None and out.shape == (64, 288):
            as_bits(out)[5, 7] ^= 1

    monkeypatch.setattr(FORMATS["fixed12"], "decode", broken)
    shown = run(*SMALL, "--formats", "fixed12", "huffman", status=1)
    assert "FAILED: fixed12 decode, bfloat16 64x288: the whole matrix, run 1 of 2" in shown.out
    assert "1 of 18432 values differ, the first at [5, 7]" in shown.out
    assert "FAILED: huffman" not in shown.out and torch.__version__ in shown.out
    assert "of 39 checks failed" in shown.err.splitlines()[-1]


def test_a_kernel_that_raises_is_reported(run, monkeypatch):
    def broken(*args):
        raise RuntimeError("an illegal instruction")

    monkeypatch.setattr(Binding, "multiply", broken)
    report = json.loads(run(*SMALL, "--formats", "fixed12", "--json", status=1).out)
    assert not report["passed"] and failed(report) == {"exact", "fused", "experts", "model"}
    assert report["checks"][-1]["detail"] == "RuntimeError: an illegal instruction"


def test_an_interruption_keeps_what_was_found(run, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(suite, "check_model", interrupt)
    report = json.loads(run(*SMALL, "--formats", "fixed12", "--json", status=130).out)
    assert (report["passed"], report["complete"], len(report["checks"])) == (False, False, 5)


def test_a_race_shows_in_a_later_run():
    results = iter([torch.ones(4), torch.ones(4), torch.zeros(4)])
    with pytest.raises(Wrong, match="run 3 of 3"):
        repeat(lambda: next(results), torch.ones(4), 3, "a call")


def test_a_kernel_that_writes_nothing_does_not_pass_on_old_memory():
    memory = torch.ones(4)
    with pytest.raises(Wrong, match="run 2 of 2"):
        repeat(lambda: memory, torch.ones(4), 2, "a call")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_the_triton_kernels_pass_and_a_missing_one_is_skipped(device):
    def statuses(format, names):
        checks = suite.checks_of(format, suite.SMALL_SHAPES, device, repeats=1)
        return [suite.run_check(check)["status"] for check in checks if check.name in names]

    assert statuses("fixed12", KERNELS) == ["passed"] * 5
    assert statuses("bitmask+huffman", {"fused", "experts"}) == ["skipped"] * 10
