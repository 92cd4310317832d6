"""The Triton kernels compile for real GPUs, which needs none to be present."""

import json
import os
import re

import pytest

from tests.models import ROOT, run_python


def test_every_kernel_compiles_for_every_target_without_spills_on_nvidia():
    pytest.importorskip("triton")
    result = run_python("-m", "tests.compile_all", env={**os.environ, "TRITON_INTERPRET": "0"})
    assert result.returncode == 0, result.stderr
    compiled = json.loads(result.stdout.splitlines()[-1])

    sources = "".join(path.read_text() for path in (ROOT / "hf_sparse").rglob("*.py"))
    kernels = set(re.findall(r"@triton\.jit.*\ndef (\w+_kernel)\(", sources))
    assert kernels
    for target in ("sm_80", "sm_89", "sm_90", "sm_100", "gfx942"):
        assert {name for built_for, name, _ in compiled if built_for == target} == kernels
    assert [row for row in compiled if row[0] != "gfx942" and row[2] != 0] == []
