"""`hf-sparse compress` and `hf-sparse decompress`."""

import json
import re
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from hf_sparse.cli.destination import check_destination, companion_folder, copy_companions, staged
from hf_sparse.cli.source import (
    describe_unused,
    open_model,
    open_original,
    read_config,
    require_compressed,
)
from hf_sparse.errors import CheckpointError, FormatError, SparseWarning
from hf_sparse.integration.config import SparseConfig
from hf_sparse.integration.loading import saved_settings
from hf_sparse.integration.report import report
from hf_sparse.nn.layers import compressed_layers, restore_layer


def compress(args: Namespace) -> None:
    settings = SparseConfig(
        args.format, args.targets, args.ignore, dict(args.override), prune=args.prune
    )
    _check_output(args)
    config = read_config(args.source, args.trust_remote_code)
    if saved_settings(config):
        raise CheckpointError(f"{args.source} is already compressed. Decompress it first.")
    if getattr(config, "quantization_config", None):
        raise CheckpointError(f"{args.source} is quantized. Start from the dense model.")
    companions = companion_folder(args.source)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "hf_sparse: nothing was compressed", SparseWarning)
            model, unused = open_original(
                args.source, args.trust_remote_code, args.dtype, quantization_config=settings
            )
    except (FormatError, SparseWarning) as error:
        raise FormatError(_as_flags(str(error).removeprefix("hf_sparse: "))) from error
    if unused:
        warnings.warn(describe_unused(model, unused), SparseWarning, stacklevel=1)
    _write(model, companions, args)


def decompress(args: Namespace) -> None:
    _check_output(args)
    require_compressed(args.source, args.trust_remote_code)
    companions = companion_folder(args.source)
    model = open_model(args.source, args.trust_remote_code)
    for layer in tqdm(compressed_layers(model).values(), desc="Decompressing"):
        restore_layer(layer)
    _write(model.dequantize(), companions, args)


def _as_flags(message: str) -> str:
    """Rewrites a remedy given as Python arguments for the command line."""
    message = message.replace("dtype=torch.", "--dtype ")
    return re.sub(r'\b(format|prune|ignore)=\[?"([^"]+)"\]?', r"--\1 \2", message)


def _check_output(args: Namespace) -> None:
    check_destination(args.source, Path(args.destination), args.force)
    if not re.fullmatch(r"\d+(\.\d+)? ?[KMGT]B", args.max_shard_size, re.IGNORECASE):
        raise ValueError(f"--max-shard-size is {args.max_shard_size!r}. Give a size such as 5GB.")


def _write(model: Any, companions: Path, args: Namespace) -> None:
    sizes = report(model)
    with staged(Path(args.destination)) as folder:
        model.save_pretrained(folder, max_shard_size=args.max_shard_size)
        copy_companions(companions, folder)
    if args.json:
        print(json.dumps(sizes.to_dict(), indent=2))
    else:
        print(f"Wrote {args.destination}. {sizes.summary()}")
