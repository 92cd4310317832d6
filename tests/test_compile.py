"""The Triton kernels compile for real GPUs, which needs none to be present."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.models import ROOT, run_python

TARGETS = ("sm_80", "sm_89", "sm_90", "sm_100", "gfx942")


def compile_for(targets):
    env = {**os.environ, "TRITON_INTERPRET": "0"}
    result = run_python("-m", "tests.compile_all", *targets, env=env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_every_kernel_compiles_for_every_target_without_spills_on_nvidia():
    pytest.importorskip("triton")
    with ThreadPoolExecutor(2) as pool:
        halves = pool.map(compile_for, (TARGETS[:3], TARGETS[3:]))
    compiled = [row for half in halves for row in half]

    sources = "".join(path.read_text() for path in (ROOT / "hf_sparse").rglob("*.py"))
    kernels = set(re.findall(r"@triton\.jit.*\ndef (\w+_kernel)\(", sources))
    assert kernels
    for target in TARGETS:
        assert {name for built_for, name, *_ in compiled if built_for == target} == kernels
    assert [row for row in compiled if row[0] != "gfx942" and row[2] != 0] == []
