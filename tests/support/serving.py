"""Runs `hf-sparse serve` in a process of its own."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

from tests.support.models import ROOT


@contextlib.contextmanager
def serving(hub, folder, *args):
    """Yields the URL of a server that runs in `folder` and downloads from the mock `hub`."""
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
