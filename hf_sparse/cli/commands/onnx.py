"""`hf-sparse onnx prune` and `hf-sparse onnx check`."""

import json
from argparse import Namespace

import hf_sparse.onnx


def prune(args: Namespace) -> None:
    report = hf_sparse.onnx.prune(args.source, args.destination, skip=args.skip, force=args.force)
    if args.json:
        print(json.dumps(report.to_dict(), indent=2))
        return
    print(f"{report}\nWrote {args.destination}.")
    if report.with_status("pruned"):
        print("Pruning is lossy: the outputs have changed, so measure the accuracy again.")


def check(args: Namespace) -> int:
    report = hf_sparse.onnx.check(args.source, skip=args.skip)
    print(json.dumps(report.to_dict(), indent=2) if args.json else report)
    return 0 if report.ok else 1
