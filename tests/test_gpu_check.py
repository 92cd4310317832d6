"""`make gpu-check`, with stand-ins for the commands that it runs."""

import json
import subprocess
import sys
import time

import pytest
import torch

from benchmarks import gpu_check
from tests.support.models import ROOT

COMMAND = """
import os, pathlib, sys
assert os.environ["HF_HUB_OFFLINE"] == "1"
if sys.argv[1] == "bench":
    pathlib.Path(sys.argv[sys.argv.index("--output") + 1], "bench.json").write_text("{}")
else:
    print('{"passed": false}')
    sys.exit(1)
"""
TESTS = """
import pytest
def test_good(): pass
def test_bad(): raise ValueError("a wrong bit")
def test_absent(): pytest.skip("no card")
"""


def test_every_step_runs_and_leaves_json_though_others_fail(tmp_path, monkeypatch):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--shard')"
    )
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    monkeypatch.setattr(gpu_check, "COMMAND", [sys.executable, "-c", COMMAND])
    monkeypatch.setattr(gpu_check, "PYTEST", [sys.executable, "-m", "pytest"])
    monkeypatch.setattr(gpu_check.os, "cpu_count", lambda: 1)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    assert gpu_check.main([str(tmp_path / "out"), "--device", "cpu"]) == 1
    found = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("out/*.json")}
    assert [step["passed"] for step in found["summary"].values()] == [False, False, True]
    assert (found["self-test"], found["bench"]) == ({"passed": False}, {})
    assert found["pytest"]["counts"] == {"passed": 1, "failed": 1, "skipped": 1}
    assert "a wrong bit" in found["pytest"]["tests"][1]["message"]


def test_a_late_job_is_interrupted_and_keeps_what_it_has(tmp_path):
    script = "import time\ntry: print('begun', flush=True); time.sleep(60)\nfinally: print('kept')"
    job = gpu_check.Job([sys.executable, "-c", script], tmp_path / "log", tmp_path / "out")
    while job.process.poll() is None and not (tmp_path / "out").read_text():
        time.sleep(0.01)
    assert gpu_check.finish([job], time.monotonic()) == [None]
    assert (tmp_path / "out").read_text().split() == ["begun", "kept"]


def test_its_commands_are_ones_that_the_program_takes(tmp_path):
    from hf_sparse.cli.arguments import parse

    commands = gpu_check.compiling_commands("cuda", tmp_path).values()
    assert {parse(command[3:]).command for command in commands} == {"self-test", "bench"}


def test_the_shards_share_out_every_test_once():
    from types import SimpleNamespace

    from tests.conftest import pytest_collection_modifyitems

    shares = [list(range(50)) for _ in range(3)]
    for own, items in enumerate(shares):
        pytest_collection_modifyitems(SimpleNamespace(getoption=lambda _, i=own: f"{i}/3"), items)
    assert all(shares) and sorted(item for share in shares for item in share) == list(range(50))


def test_without_a_gpu_it_says_so_at_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main([str(tmp_path)])
    assert "finds no GPU" in capsys.readouterr().err


def test_make_needs_a_folder_and_installs_nothing():
    def make(*args):
        command = ["make", "--dry-run", "--always-make", "gpu-check", "PYTHON=mine", *args]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)

    assert "OUT=folder" in make("OUT=").stderr
    lines = [line for line in make("OUT=a b").stdout.splitlines() if not line.startswith("make")]
    assert [line.strip() for line in lines] == ['mine -m benchmarks.gpu_check "a b"']
