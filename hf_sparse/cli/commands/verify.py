"""`hf-sparse verify`."""

import json
from argparse import Namespace

from hf_sparse.cli.output import print_notes
from hf_sparse.cli.places import source_of
from hf_sparse.cli.values import torch_dtype
from hf_sparse.convert import verify as convert
from hf_sparse.convert.source import Source
from hf_sparse.errors import REMEDY, CheckpointError


def verify(args: Namespace) -> None:
    source = source_of(args)
    if source.adapter and not source.adapter.is_compressed:
        source = source.whole_model
        print_notes(
            [f"{args.source} is a PEFT adapter, and has no checksums. This checks {source.name}."]
        )
    against = Source(args.against, args.trust_remote_code) if args.against else None
    verdict = convert.verify(source, against, torch_dtype(args.dtype))
    print_notes(verdict.notes)
    if args.json:
        faults = verdict.tensor_faults | verdict.file_faults
        result = {
            "ok": not faults,
            "compressed_layers": verdict.compressed_layers,
            "against": args.against,
            "faults": faults,
            "left_out": verdict.unused,
            "hashed_files": verdict.hashed_files,
            "changes": verdict.changes,
        }
        print(json.dumps(result, indent=2))
    for name, fault in verdict.tensor_faults.items():
        count = len(verdict.tensor_faults)
        raise CheckpointError(f"{count} tensors fail, first {name}: {fault}. {verdict.remedy}.")
    for name, fault in verdict.file_faults.items():
        count = len(verdict.file_faults)
        raise CheckpointError(f"{count} files fail, first {name}: {fault}. {REMEDY}")
    if not args.json:
        print(f"OK: {verdict.compressed_layers} compressed layers {_checked(verdict, against)}.")
        if verdict.unused_note:
            print(verdict.unused_note)


def _checked(verdict: convert.Verdict, against: Source | None) -> str:
    if against:
        return "and all other weights equal the original's"
    if verdict.hashed_files:
        files = "the file has its" if verdict.hashed_files == 1 else "{} files have their"
        hashes = f"{files.format(verdict.hashed_files)} recorded SHA-256"
        return f"decode, all tensors match their checksums, and {hashes}"
    if verdict.has_checksums:
        return "decode, and all tensors match their checksums"
    return "are well formed. --against checks the values"
