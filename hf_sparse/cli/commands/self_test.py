"""`hf-sparse self-test`."""

import contextlib
import json
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm
from transformers.utils import logging

from hf_sparse.bench.machine import describe_in_full
from hf_sparse.bench.self_test.report import as_text
from hf_sparse.bench.self_test.suite import (
    FAILED,
    REAL_SHAPES,
    SMALL_SHAPES,
    Result,
    checks_of,
    run_check,
)
from hf_sparse.cli.devices import choose_device
from hf_sparse.formats import FORMATS


def self_test(args: Namespace) -> None:
    device, start = choose_device(args.device), time.perf_counter()
    repeats = args.repeats or (20 if device.type == "cuda" else 3)
    shapes = SMALL_SHAPES if args.small else REAL_SHAPES
    plans = [(format, shapes, device, repeats) for format in dict.fromkeys(args.formats or FORMATS)]
    total = sum(1 for plan in plans for _ in checks_of(*plan))
    # The device is described first, since a faulty kernel may leave it unusable.
    report: dict[str, Any] = {"machine": describe_in_full(device), "repeats": repeats}
    results: list[Result] = []
    try:
        with _without_loading_bars():
            checks = (check for plan in plans for check in checks_of(*plan))
            for check in tqdm(checks, total=total, desc="Checking"):
                results.append(run_check(check))
    finally:  # What was found before Ctrl-C is worth reporting.
        failures = [result for result in results if result["status"] == FAILED]
        is_complete = len(results) == total
        report |= {"passed": is_complete and not failures, "complete": is_complete}
        report |= {"seconds": time.perf_counter() - start, "checks": results}
        print(json.dumps(report, indent=2) if args.json else as_text(report))
    if args.traceback:
        sys.stderr.writelines(result.get("traceback", "") for result in failures)
    if failures:
        raise RuntimeError(f"{len(failures)} of {total} checks failed. Please report them.")


@contextlib.contextmanager
def _without_loading_bars() -> Iterator[None]:
    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if had_bars:
            logging.enable_progress_bar()
