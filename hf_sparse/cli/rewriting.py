"""The steps shared by the commands that read one model and write another."""

import dataclasses
import re
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.utils import ADAPTER_CONFIG_NAME, GENERATION_CONFIG_NAME

from hf_sparse.checkpoint.staging import check_destination
from hf_sparse.convert.compare import differences
from hf_sparse.convert.source import Source
from hf_sparse.errors import CheckpointError
from hf_sparse.hosts.transformers.config import saved_settings
from hf_sparse.hosts.transformers.load_by_tensor import has_compressed_ends


def _refuse_quantized(source: Source) -> None:
    config = source.checkpoint.config
    if getattr(config, "quantization_config", None) and not saved_settings(config):
        raise CheckpointError(f"{source.name} is quantized. Start from the dense model.")


def shard_bytes(args: Namespace) -> int:
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])B", args.max_shard_size.upper())):
        raise ValueError(f"--max-shard-size is {args.max_shard_size!r}. Give a size such as 5GB.")
    return int(float(size[1]) * 1000 ** " KMGT".index(size[2]))


def open_source(args: Namespace) -> Source:
    """Raises now for whatever would stop the result from being written."""
    inner = Path(args.source, (args.subfolder or "").strip("/"))
    check_destination(str(inner), Path(args.destination), args.force)
    if args.base:
        check_destination(args.base, Path(args.destination), args.force)
    shard_bytes(args)
    source = Source.of(args)
    _refuse_quantized(source)
    if ADAPTER_CONFIG_NAME in source.companions:  # Which also downloads them now.
        raise CheckpointError(
            f"{source.name} holds a PEFT adapter. Merge it and save the model, or give the base "
            "model and add the adapter to the result."
        )
    source.warn_of_left_behind()
    return source


def open_for_compressing(args: Namespace) -> Source:
    source = open_source(args)
    if saved_settings(source.checkpoint.config):
        raise CheckpointError(f"{source.name} is already compressed. Decompress it first.")
    return source


def wants_embeddings(asked: bool | None, source: Source) -> bool:
    return has_compressed_ends(source.checkpoint) if asked is None else asked


def as_flags(message: str) -> str:
    """Rewrites a remedy given as Python arguments for the command line."""
    message = message.replace("dtype=torch.", "--dtype ")
    return re.sub(r'\b(format|prune|ignore)=\[?"([^"]+)"\]?', r"--\1 \2", message)


def save(model: Any, source: Source, args: Namespace, folder: Path) -> None:
    has_own = model.can_generate() and GENERATION_CONFIG_NAME in source.companions
    if has_own:  # The file is copied, since Transformers loads some that it refuses to save.
        model.generation_config = GenerationConfig()
    model.save_pretrained(folder, max_shard_size=shard_bytes(args))
    if has_own:
        (folder / GENERATION_CONFIG_NAME).unlink()
    source.copy_companions(folder)


def check_written(folder: Path, source: Source, cast: str | None, **lossy: Collection[str]) -> None:
    """`lossy` names the pruned weights, as for `differences`."""
    written = Source(str(folder), source.is_trusted).checkpoint
    fresh = dataclasses.replace(source.checkpoint)  # The model may have written to the old views.
    for name, fault in differences(written, fresh, getattr(torch, cast) if cast else None, **lossy):
        raise CheckpointError(
            f"{name} does not decode to its source: {fault}. Nothing was written. Either the "
            "model's code changes it, or this machine's memory or disk does. Please report it."
        )
