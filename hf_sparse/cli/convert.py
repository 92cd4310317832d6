"""`hf-sparse compress` and `hf-sparse decompress`."""

import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers.utils import CONFIG_NAME

from hf_sparse.cli.destination import staged
from hf_sparse.cli.publishing import open_repository
from hf_sparse.cli.recipes import Recipe, recipe_for
from hf_sparse.cli.rewriting import (
    announce,
    as_flags,
    dense_config,
    dense_tensors,
    open_original,
    open_source,
    refuse_native,
    save,
    shard_bytes,
    wants_embeddings,
    warn_of_loss,
)
from hf_sparse.cli.source import Source
from hf_sparse.errors import CheckpointError, FormatError, SparseWarning
from hf_sparse.integration.comparing import differences
from hf_sparse.integration.config import SparseConfig
from hf_sparse.interop.writing import write_shards
from hf_sparse.pruning.methods import MAGNITUDE


def compress(args: Namespace) -> None:
    recipe = recipe_for(args)
    if recipe.method not in (None, MAGNITUDE) or bool(recipe.method) == (recipe.sparsity is None):
        raise ValueError(
            f"{args.config} is for `hf-sparse prune`. compress prunes only by magnitude, with a "
            "line such as `prune: 0.5`."
        )
    settings = SparseConfig(
        recipe.format, recipe.targets, recipe.ignore, recipe.overrides, prune=recipe.sparsity
    )
    source = open_source(args)
    refuse_native(source)
    settings.embeddings = wants_embeddings(recipe.embeddings, source)
    repo_id = open_repository(args)
    with staged(Path(args.destination)) as folder:
        settings.spill_folder = folder.parent
        save(_compressed(source, recipe.dtype, settings), source, args, folder)
        if args.verify:
            _check_written(Source(str(folder), args.trust_remote_code), source, recipe)
    announce(args, repo_id)
    if recipe.sparsity:
        warn_of_loss(args)


def _compressed(source: Source, cast: str | None, settings: SparseConfig) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "hf_sparse: nothing was compressed", SparseWarning)
            return open_original(source, cast, quantization_config=settings)
    except (FormatError, SparseWarning) as error:
        raise FormatError(as_flags(str(error).removeprefix("hf_sparse: "))) from error


def _check_written(written: Source, source: Source, recipe: Recipe) -> None:
    cast = getattr(torch, recipe.dtype) if recipe.dtype else None
    for name, fault in differences(
        written.checkpoint, source.checkpoint, cast, bool(recipe.sparsity)
    ):
        raise CheckpointError(
            f"{name} does not decode to its source: {fault}. Nothing was written. Check this "
            "machine's memory and disk, and please report it if it happens again."
        )


def decompress(args: Namespace) -> None:
    source = open_source(args)
    source.require_compressed()
    tensors, size = dense_tensors(source), shard_bytes(args)
    with staged(Path(args.destination)) as folder:
        write_shards(
            ({key: tensors[key].read()} for key in tqdm(tensors, "Decompressing")), folder, size
        )
        dense_config(source, tensors).to_json_file(
            folder / CONFIG_NAME
        )  # Last: nothing loads without it.
        source.copy_companions(folder)
    announce(args)
