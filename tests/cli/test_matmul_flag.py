"""`--matmul` and HF_SPARSE_MATMUL in the commands."""

import os

import pytest

from hf_sparse.cli.commands import evaluate, generate, serve
from hf_sparse.convert.loading import load_source
from tests.support.models import QUERY

VARIABLE = "HF_SPARSE_MATMUL"


@pytest.mark.parametrize("flags", [(), ("--prune", "0.5")])
def test_compress_writes_the_same_bytes_whatever_the_variable(
    flags, dense, run, tmp_path, monkeypatch
):
    written = []
    for variable in ("exact", "fused", "fast"):
        monkeypatch.setenv(VARIABLE, variable)
        run("compress", dense, out := tmp_path / variable, *flags)
        run("verify", out)
        written.append({p.name: p.read_bytes() for p in out.iterdir() if p.is_file()})
    assert written[0] == written[1] == written[2]


def test_commands_run_as_asked_but_a_baseline_runs_exact(dense, text, run, tmp_path, monkeypatch):
    def noting(*args, **kwargs):
        model = load_source(*args, **kwargs)
        seen.append(model.get_submodule(QUERY).matmul)
        return model

    seen, out = [], tmp_path / "out"
    run("compress", dense, out)
    monkeypatch.setenv(VARIABLE, "fused")
    for command in (evaluate, generate):
        monkeypatch.setattr(command, "load_source", noting)
    sample = ("--text", text, "--samples", "1", "--length", "8", "--dtype", "bfloat16")
    run("eval", out, *sample, "--baseline", out)
    run("eval", out, *sample, "--matmul", "exact")
    run("generate", out, "w5", "--max-new-tokens", "1")
    assert seen == ["fused", "exact", "exact", "fused"]


def test_serve_hands_its_choice_to_the_server(run, fails, monkeypatch):
    for package in ("fastapi", "uvicorn", "openai"):
        pytest.importorskip(package)
    seen, command = [], serve._transformers_command()
    monkeypatch.setattr(command, "invoke", lambda context: seen.append(os.environ[VARIABLE]))
    monkeypatch.setattr(serve, "_transformers_command", lambda: command)
    monkeypatch.setenv(VARIABLE, "fused")
    run("serve")
    run("serve", "--matmul", "exact")
    assert (seen, os.environ[VARIABLE]) == (["fused", "exact"], "fused")
    monkeypatch.setenv(VARIABLE, "fast")
    assert "HF_SPARSE_MATMUL is 'fast'" in fails("serve")
