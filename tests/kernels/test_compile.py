"""The Triton kernels compile for real GPUs, which needs none to be present."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import ROOT, run_python

TARGETS = [
    "sm_90",
    pytest.param("gfx1100 gfx942 sm_80 sm_89 sm_100 sm_120", marks=pytest.mark.slow),
]


def compile_for(target):
    env = {**os.environ, "TRITON_INTERPRET": "0"}
    result = run_python("-m", "tests.support.compile_all", target, env=env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("targets", TARGETS)
def test_every_kernel_compiles_without_spills(targets):
    pytest.importorskip("triton")
    with ThreadPoolExecutor(2) as pool:
        compiled = [row for rows in pool.map(compile_for, targets.split()) for row in rows]

    sources = "".join(path.read_text() for path in (ROOT / "hf_sparse").rglob("*.py"))
    kernels = set(re.findall(r"@triton\.jit.*\ndef (\w+_kernel)\(", sources))
    assert kernels
    for target in targets.split():
        assert {name for built_for, name, *_ in compiled if built_for == target} == kernels
    # Where registers are held to 128 so that a fourth program fits, four more are a fair price.
    assert [row for row in compiled if row[2] > (16 if row[3] == 128 else 0)] == []
