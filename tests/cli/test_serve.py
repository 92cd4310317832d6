"""`hf-sparse serve`."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
from transformers.utils import import_utils

from tests.support.models import ROOT


@pytest.fixture
def extra():
    for package in ("fastapi", "uvicorn", "openai"):
        pytest.importorskip(package)


@contextlib.contextmanager
def serving(hub, folder, *args):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "home"), "HF_HUB_DISABLE_XET": "1"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "hf_sparse", "serve", "--port", str(port), *args]
    log = folder / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 300
        while f"running on http://localhost:{port}" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield f"http://localhost:{port}/v1"
        server.send_signal(signal.SIGINT)
        assert server.wait(60) in (0, 130) and "Traceback" not in log.read_text(), log.read_text()
    finally:
        server.kill()
        server.wait()


def test_the_compressed_model_answers_a_chat_request(extra, hub, dense, run, tmp_path):
    import openai

    def generated(folder):
        flags = ("--max-new-tokens", "8", "--device", "cpu", "--json")
        return json.loads(run("generate", folder, "w5 w6", *flags).out)["text"]

    run("compress", dense, tmp_path / "pruned", "--prune", "2:4")
    hub.add("me/tiny", dense)
    hub.add("me/tiny", tmp_path / "pruned", branch="v2")
    with (
        serving(hub, tmp_path, "--device", "cpu", "me/tiny", "--revision", "v2") as url,
        openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client,
    ):
        assert "model.safetensors" in hub.downloads  # Before any request.
        reply = client.chat.completions.create(
            model="me/tiny@v2",
            messages=[{"role": "user", "content": "w5 w6"}],
            max_tokens=8,
            temperature=0,
        )
    assert reply.choices[0].message.content == generated(tmp_path / "pruned") != generated(dense)


def test_mistakes_stop_it_before_it_starts(extra, hub, dense, run, fails, tmp_path):
    assert "--prot" in fails("serve", dense, "--prot", "1", status=2)
    assert "neither a folder nor a model" in fails("serve", "me/missing")
    assert "Name a model" in fails("serve", "--revision", "v2")
    assert "Leave out --revision" in fails("serve", dense, "--revision", "v2")
    run("export", dense, tmp_path / "units", "--to", "dfloat11")
    assert "hf-sparse compress" in fails("serve", tmp_path / "units")


def test_a_missing_extra_is_named(fails, monkeypatch):
    monkeypatch.setattr(import_utils, "is_serve_available", lambda: False)
    assert 'pip install "hf-sparse[serve]"' in fails("serve")


def test_other_commands_still_refuse_unknown_flags(fails, dense):
    assert "unrecognized arguments: --port" in fails("inspect", dense, "--port", "1", status=2)
