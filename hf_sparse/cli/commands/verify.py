"""`hf-sparse verify`."""

import json
from argparse import Namespace

import torch
from tqdm import tqdm

from hf_sparse.bits.views import dtype_name
from hf_sparse.checkpoint.tensors import main_dtype
from hf_sparse.convert.compare import differences
from hf_sparse.convert.source import Source, describe_unused
from hf_sparse.errors import CheckpointError
from hf_sparse.hosts.transformers.config import saved_settings


def verify(args: Namespace) -> None:
    source = Source.of(args)
    source.require_compressed()
    original = Source(args.against, args.trust_remote_code) if args.against else None
    if original:
        original.warn_of_left_behind()
    copy = source.checkpoint
    layers = [lazy for lazy in copy.tensors.values() if lazy.format]
    faults: dict[str, str] = {}
    unused = original.checkpoint.unused if original else []
    if original:
        cast = getattr(torch, args.dtype) if args.dtype else None
        faults = dict(differences(copy, original.checkpoint, cast))
    else:
        for lazy in tqdm(layers, desc="Decoding"):
            lazy.read()

    if args.json:
        result = {"ok": not faults, "compressed_layers": len(layers), "against": args.against}
        print(json.dumps({**result, "faults": faults, "left_out": unused}, indent=2))
    if original and faults:
        name, fault = next(iter(faults.items()))
        remedy = _remedy(source, original)
        raise CheckpointError(f"{len(faults)} tensors fail, first {name}: {fault}. {remedy}.")
    if args.json:
        return
    if original:
        print(f"OK: {len(layers)} compressed layers and all other weights equal the original's.")
    elif not (copy.contents and copy.contents.has_checksums):
        print(f"OK: {len(layers)} compressed layers are well formed. --against checks the values.")
    else:
        print(f"OK: {len(layers)} compressed layers decode, and all tensors match their checksums.")
    if unused:
        print(describe_unused(copy.outline.model, unused))


def _remedy(source: Source, original: Source) -> str:
    if (saved_settings(source.checkpoint.config) or {}).get("prune"):
        return "It was pruned when compressed"
    found, expected = (main_dtype(side.checkpoint.tensors.values()) for side in (source, original))
    if found != expected:
        return f"It was cast: to compare after that, pass --dtype {dtype_name(found)}"
    return "Compress the original again"
