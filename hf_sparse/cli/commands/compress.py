"""`hf-sparse compress`."""

import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from hf_sparse.checkpoint.staging import staged
from hf_sparse.cli.output import announce, warn_of_loss
from hf_sparse.cli.recipes import recipe_for
from hf_sparse.cli.rewriting import (
    as_flags,
    check_written,
    open_for_compressing,
    save,
    wants_embeddings,
)
from hf_sparse.convert.source import Source
from hf_sparse.errors import FormatError, SparseWarning
from hf_sparse.hosts.transformers.config import SparseConfig
from hf_sparse.hub.repository import open_repository
from hf_sparse.model.selection import select_quietly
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
    source = open_for_compressing(args)
    settings.embeddings = wants_embeddings(recipe.embeddings, source)
    repo_id = open_repository(args)
    with staged(Path(args.destination), args.force) as folder:
        settings._spill_folder = folder.parent
        save(_compressed(source, recipe.dtype, settings), source, args, folder)
        if args.verify:
            empty = source.checkpoint.outline.model
            targets = select_quietly(empty, settings) if settings.prune else {}
            zeroed = {name for name, target in targets.items() if target.prune}
            check_written(folder, source, recipe.dtype, zeroed=zeroed)
    announce(args, repo_id)
    if recipe.sparsity:
        warn_of_loss(args)


def _compressed(source: Source, cast: str | None, settings: SparseConfig) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "hf_sparse: nothing was compressed", SparseWarning)
            return source.original(cast, quantization_config=settings)
    except (FormatError, SparseWarning) as error:
        raise FormatError(as_flags(str(error).removeprefix("hf_sparse: "))) from error
