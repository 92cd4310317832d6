"""`hf-sparse prune`."""

import dataclasses
from argparse import Namespace
from typing import Any

from hf_sparse.cli.corpus import selected_windows, window_length
from hf_sparse.cli.data.selection import Selection
from hf_sparse.cli.devices import choose_device
from hf_sparse.cli.output import announce, warn_of_loss
from hf_sparse.cli.places import destination_of, repository_of, source_of
from hf_sparse.cli.recipes import Recipe, recipe_for
from hf_sparse.cli.values import torch_dtype
from hf_sparse.convert import prune as convert
from hf_sparse.convert.loading import load_tokenizer
from hf_sparse.convert.source import MERGE_FIRST, Source
from hf_sparse.errors import warn
from hf_sparse.model.settings import Settings
from hf_sparse.pruning.methods import MAGNITUDE, METHODS

DEFAULT_SAMPLES = 32


def prune(args: Namespace) -> None:
    recipe, device = recipe_for(args), choose_device(args.device)
    if recipe.method is None or recipe.sparsity is None:
        raise ValueError(
            f"Say how to prune: --method ({', '.join(METHODS)}) and --sparsity (0.5, 2:4), or a "
            "--config that has them."
        )
    settings = Settings(recipe.format, recipe.targets, recipe.ignore, recipe.overrides)
    source, dtype = source_of(args), torch_dtype(recipe.dtype)
    source.refuse_adapter(MERGE_FIRST)
    how = convert.Pruning(
        recipe.method, recipe.sparsity, _calibration(args, recipe, source), device
    )
    repo_id = repository_of(args, source)
    result, report = convert.prune(
        source, destination_of(args), how, settings, recipe.embeddings, dtype
    )
    announce(args, result, "No weight changed.", repo_id, pruning=dataclasses.asdict(report))
    if not args.json:
        print(report)
    warn_of_loss(args)


def _calibration(args: Namespace, recipe: Recipe, source: Source) -> list[Any] | None:
    if recipe.method == MAGNITUDE:
        if args.calibration:
            warn("magnitude pruning does not read --calibration.")
        return None
    if recipe.calibration is None:
        raise ValueError(
            f"{recipe.method} needs text like that which the model will see. Pass --calibration "
            "with a text file, a table or a dataset."
        )
    tokenizer, config = load_tokenizer(source), source.checkpoint.config
    count, length = recipe.samples or DEFAULT_SAMPLES, window_length(config, recipe.length)
    selection = Selection(recipe.text_column or (), recipe.dataset_config, recipe.split)
    windows = selected_windows(recipe.calibration, selection, tokenizer, length, count)
    if windows.numel() < count * length:
        warn(
            f"{recipe.calibration} fills only {windows.numel()} of the {count} x {length} tokens "
            "for calibration. More text prunes better."
        )
    if config.is_encoder_decoder:
        return [{"input_ids": window, "decoder_input_ids": window} for window in windows]
    return list(windows)
