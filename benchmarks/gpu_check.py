"""Runs the self-test, the GPU tests and the benchmark from the tree, and keeps their JSON.

Triton compiles on one core, and that takes most of the time. So the tests run in several processes,
beside others that fill the cache for each format. The two steps that report times then run alone.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from hf_sparse.formats import FORMATS

ROOT = Path(__file__).resolve().parent.parent
COMMAND = [sys.executable, "-m", "hf_sparse"]
PYTEST = [sys.executable, "-m", "pytest", "-m", "gpu or compiled", "-q", "-p", "no:cacheprovider"]
BENCH = ["bench", "--batches", "1", "8", "64"]

_GRACE_SECONDS = 8  # An interrupted process has this long to write what it has found.
_NO_TESTS = 5  # pytest's status for a share that is empty.
_OUTCOMES = {"failure": "failed", "error": "failed", "skipped": "skipped"}

Step = dict[str, Any]


class Job:
    """A process whose output goes to a log."""

    def __init__(
        self, command: Sequence[str], log: Path, stdout: Path | None = None, threads: int = 0
    ) -> None:
        paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
        env = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(paths)}
        if threads:  # Processes share the cores, so threads that wait must not spin.
            env |= {"OMP_NUM_THREADS": str(threads), "OMP_WAIT_POLICY": "passive"}
        with log.open("w") as errors, stdout.open("w") if stdout else errors as out:
            self.process = subprocess.Popen(
                command, cwd=ROOT, env=env, stdout=out, stderr=errors, preexec_fn=_heed_interrupts
            )


def _heed_interrupts() -> None:
    """A shell makes its background jobs ignore them, and their children would inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def finish(jobs: Sequence[Job], deadline: float) -> list[int | None]:
    """Each job's exit status, or None for one that had to be stopped."""

    def still_running(until: float) -> list[Job]:
        while (left := [j for j in jobs if j.process.poll() is None]) and time.monotonic() < until:
            time.sleep(0.05)
        return left

    late = still_running(deadline)
    for job in late:
        job.process.send_signal(signal.SIGINT)
    for job in still_running(time.monotonic() + _GRACE_SECONDS):
        job.process.kill()
        job.process.wait()
    return [None if job in late else job.process.returncode for job in jobs]


def _step(statuses: Sequence[int | None], start: float) -> Step:
    step = {"passed": all(status == 0 for status in statuses), "timed_out": None in statuses}
    return step | {"statuses": list(statuses), "seconds": round(time.monotonic() - start, 1)}


def compiling_commands(device: str, scratch: Path) -> dict[str, list[str]]:
    """For each format, the later steps' own calls, each made as few times as can be."""
    quickly = ["--seconds", "0", "--working-set-mb", "1", "--tokens", "2", "--runs", "1"]
    commands = {}
    for number, format in enumerate(FORMATS):
        own, output = ["--formats", format, "--device", device], str(scratch / str(number))
        commands[f"compile-self-test-{number}"] = [*COMMAND, "self-test", "--repeats", "1", *own]
        commands[f"compile-bench-{number}"] = [*COMMAND, *BENCH, *quickly, "--output", output, *own]
    return commands


def run_tests(out: Path, device: str, shards: int, deadline: float) -> Step:
    start, logs = time.monotonic(), out / "logs"
    with tempfile.TemporaryDirectory() as folder:
        reports = [Path(folder, f"{shard}.xml") for shard in range(shards)]
        jobs = []
        for shard, report in enumerate(reports):
            options = [f"--shard={shard}/{shards}", f"--junitxml={report}"]
            options += [f"--basetemp={folder}/tmp{shard}", "--continue-on-collection-errors"]
            jobs.append(Job([*PYTEST, *options], logs / f"pytest-{shard}.log", threads=2))
        for name, command in compiling_commands(device, Path(folder)).items():
            jobs.append(Job(command, logs / f"{name}.log", threads=2))
        statuses = finish(jobs, deadline)[:shards]  # The later steps judge the other jobs' work.
        tests = [test for report in reports if report.exists() for test in read_junit(report)]
    counts = Counter(test["outcome"] for test in tests)
    (out / "pytest.json").write_text(json.dumps({"counts": counts, "tests": tests}, indent=2))
    step = _step([0 if status == _NO_TESTS else status for status in statuses], start)
    return step | {"passed": step["passed"] and counts["passed"] > 0, "counts": counts}


def read_junit(report: Path) -> list[dict[str, Any]]:
    try:
        cases = ElementTree.parse(report).iter("testcase")
    except ElementTree.ParseError:  # Its process was killed while it wrote.
        return []
    tests = []
    for case in (case for case in cases if case.get("name")):  # An interrupted one has no name.
        verdict = next((child for child in case if child.tag in _OUTCOMES), None)
        test = {"name": f"{case.get('classname')}::{case.get('name')}"}
        test |= {"seconds": float(case.get("time", 0)), "outcome": "passed"}
        if verdict is not None:
            test |= {"outcome": _OUTCOMES[verdict.tag], "message": verdict.get("message")}
        tests.append(test)
    return tests


def run_self_test(out: Path, device: str, deadline: float) -> Step:
    start, command = time.monotonic(), [*COMMAND, "self-test", "--json", "--device", device]
    job = Job(command, out / "logs/self-test.log", out / "self-test.json")
    return _step(finish([job], deadline), start)


def run_bench(out: Path, device: str, deadline: float) -> Step:
    start, options = time.monotonic(), ["--seconds", "0.03", "--runs", "2", "--device", device]
    job = Job([*COMMAND, *BENCH, *options, "--output", str(out)], out / "logs/bench.log")
    return _step(finish([job], deadline), start)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the results")
    parser.add_argument("--seconds", type=float, default=450, help="the limit for all steps")
    parser.add_argument("--device", default="cuda", help="default: %(default)s")
    args = parser.parse_args(argv)
    if args.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error(f"the torch of {sys.executable} finds no GPU")
    out, start = args.out.resolve(), time.monotonic()
    (out / "logs").mkdir(parents=True, exist_ok=True)
    for name in ("summary.json", "pytest.json", "self-test.json", "bench.json", "bench.png"):
        (out / name).unlink(missing_ok=True)  # An earlier run's file must not pass for this one's.

    # Deadlines count from the start, so a step has the time that earlier ones left.
    shards = max(1, min(10, (os.cpu_count() or 1) * 5 // 8))
    steps = {
        "pytest": lambda: run_tests(out, args.device, shards, start + 0.55 * args.seconds),
        "self-test": lambda: run_self_test(out, args.device, start + 0.75 * args.seconds),
        "bench": lambda: run_bench(out, args.device, start + args.seconds),
    }
    summary: dict[str, Step] = {}
    for name, run in steps.items():
        summary[name] = step = run()
        (out / "summary.json").write_text(json.dumps(summary, indent=2))
        verdict = "passed" if step["passed"] else "TIMED OUT" if step["timed_out"] else "FAILED"
        print(f"{name}: {verdict} in {step['seconds']:.0f} s", flush=True)
    print(f"The results are in {out}")
    return 0 if all(step["passed"] for step in summary.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
