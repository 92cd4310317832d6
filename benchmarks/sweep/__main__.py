"""Compares every model type in Transformers' Auto mappings, built small, with its compressed self.

It exits with 1 on any silent difference, crash, or error that is not listed as known.
"""

import argparse
import dataclasses
import json
import os
import sys
import time
from pathlib import Path

from benchmarks.sweep.classes import model_types
from benchmarks.sweep.outcome import Verdict
from benchmarks.sweep.summary import is_acceptable, markdown
from benchmarks.sweep.trial import try_type
from benchmarks.sweep.workers import run_all

# A whole sweep with fewer identical types means that Transformers has outgrown the shrinker.
MIN_IDENTICAL = 300
_WORKERS_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TRANSFORMERS_VERBOSITY": "critical",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="such as llama; default: all")
    parser.add_argument("--processes", type=int, default=2, help="default: 2")
    parser.add_argument("--seconds", type=float, default=300, help="for each type; default: 300")
    parser.add_argument("--json", type=Path, help="write each outcome here, with what stays dense")
    args = parser.parse_args()
    if unknown := sorted(set(args.types) - set(model_types())):
        parser.error(f"{unknown[0]} is not a model_type in this Transformers' Auto mappings.")
    if args.processes < 1:
        parser.error("--processes must be at least 1.")
    return args


def main() -> int:
    args, start, outcomes = parse(), time.monotonic(), []
    os.environ.update(_WORKERS_ENVIRONMENT)
    for outcome in run_all(try_type, args.types or model_types(), args.processes, args.seconds):
        outcomes.append(outcome)
        print(
            f"{outcome.model_type}: {outcome.verdict.value}",
            *outcome.details,
            sep="\n    ",
            file=sys.stderr,
        )
    outcomes.sort(key=lambda outcome: outcome.model_type)
    if args.json:
        args.json.write_text(json.dumps(list(map(dataclasses.asdict, outcomes)), indent=1))
    print(f"{len(outcomes)} types in {time.monotonic() - start:.0f} s.\n\n{markdown(outcomes)}")
    if not args.types and sum(o.verdict is Verdict.IDENTICAL for o in outcomes) < MIN_IDENTICAL:
        print(f"\nFewer than {MIN_IDENTICAL} types are identical.")
        return 1
    return 0 if all(map(is_acceptable, outcomes)) else 1


if __name__ == "__main__":
    sys.exit(main())
