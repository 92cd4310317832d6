"""`hf-sparse prune`."""

import dataclasses
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path
from typing import Any

from hf_sparse.checkpoint.staging import staged
from hf_sparse.cli.corpus import read_windows, window_length
from hf_sparse.cli.devices import choose_device
from hf_sparse.cli.output import announce, warn_of_loss
from hf_sparse.cli.recipes import Recipe, recipe_for
from hf_sparse.cli.rewriting import (
    as_flags,
    check_written,
    open_for_compressing,
    save,
    wants_embeddings,
)
from hf_sparse.convert.source import Source
from hf_sparse.errors import FormatError, warn
from hf_sparse.formats import AUTO, compress
from hf_sparse.hosts.transformers.config import SparseConfig
from hf_sparse.hosts.transformers.quantizer import compress_loaded
from hf_sparse.hub.repository import open_repository
from hf_sparse.model import prune as pruning
from hf_sparse.model.selection import select_targets
from hf_sparse.patterns import Pattern, parse_sparsity
from hf_sparse.pruning.magnitude import prune_by_magnitude
from hf_sparse.pruning.methods import MAGNITUDE, METHODS

DEFAULT_SAMPLES = 32


def prune(args: Namespace) -> None:
    recipe, device = recipe_for(args), choose_device(args.device)
    if recipe.method is None or recipe.sparsity is None:
        raise ValueError(
            f"Say how to prune: --method ({', '.join(METHODS)}) and --sparsity (0.5, 2:4), or a "
            "--config that has them."
        )
    method, choice = recipe.method, SparseConfig(targets=recipe.targets, ignore=recipe.ignore)
    pattern = parse_sparsity(recipe.sparsity)
    source = open_for_compressing(args)
    recipe = dataclasses.replace(recipe, embeddings=wants_embeddings(recipe.embeddings, source))
    windows = _calibration(args, recipe, source)
    repo_id = open_repository(args)
    model = source.original(recipe.dtype, dequantize=True)
    plan = pruning.plan_pruning(model, pattern, choice)
    if not plan.layers:
        why = pruning.PruneReport(method, pattern.setting, (), plan.skipped)
        raise ValueError(f"{why} Choose another --sparsity, --targets or --ignore.")
    _try_formats(model, _storage(model, recipe, plan.layers), plan, pattern)

    with staged(Path(args.destination), args.force) as folder:  # Fails now, if it cannot write.
        result = pruning.prune(
            model, method, pattern, windows,
            targets=choice.targets, ignore=choice.ignore, device=device,
        )  # fmt: skip
        compress_loaded(model, _storage(model, recipe, result.pruned))
        model.hf_quantizer.quantization_config.prune = result.sparsity
        save(model, source, args, folder)
        refitted = {f"{name}.weight" for name in result.pruned}
        check_written(folder, source, recipe.dtype, refitted=refitted)
    announce(args, repo_id, pruning=dataclasses.asdict(result))
    if not args.json:
        print(result)
    warn_of_loss(args)


def _calibration(args: Namespace, recipe: Recipe, source: Source) -> list[Any] | None:
    if recipe.method == MAGNITUDE:
        if args.calibration:
            warn("magnitude pruning does not read --calibration.")
        return None
    if recipe.calibration is None:
        raise ValueError(
            f"{recipe.method} needs text like that which the model will see. Pass --calibration "
            "with a text or JSON Lines file."
        )
    tokenizer, config = source.tokenizer(), source.checkpoint.config
    count, length = recipe.samples or DEFAULT_SAMPLES, window_length(config, recipe.length)
    windows = read_windows(recipe.calibration, tokenizer, length, count)
    if windows.numel() < count * length:
        warn(
            f"{recipe.calibration} fills only {windows.numel()} of the {count} x {length} tokens "
            "for calibration. More text prunes better."
        )
    if config.is_encoder_decoder:
        return [{"input_ids": window, "decoder_input_ids": window} for window in windows]
    return list(windows)


def _storage(model: Any, recipe: Recipe, pruned: Collection[str]) -> SparseConfig:
    """Layers that are not pruned are still compressed, in whatever format suits them."""
    overrides, embeddings = dict(recipe.overrides or {}), bool(recipe.embeddings)
    if recipe.format != AUTO:
        targets = select_targets(model, SparseConfig(embeddings=embeddings))
        names = (key.removesuffix(".weight") for key in targets)
        overrides |= {name: AUTO for name in names if name not in pruned and name not in overrides}
    return SparseConfig(recipe.format, overrides=overrides, embeddings=embeddings)


def _try_formats(model: Any, storage: SparseConfig, plan: pruning.Plan, pattern: Pattern) -> None:
    """So that a format which will not fit fails now, and not after hours of pruning."""
    pruned, tried = plan.layers, set()
    for key, target in select_targets(model, storage).items():
        name, matrix = key.removesuffix(".weight"), target.slot.weight.detach()
        matrix = matrix.mT if target.slot.is_transposed else matrix
        kind = (target.format, matrix.shape, matrix.dtype, name in pruned or name)
        if target.format != AUTO and kind not in tried:
            tried.add(kind)
            trial = prune_by_magnitude(matrix, pattern) if name in pruned else matrix
            try:
                compress(trial, target.format)
            except FormatError as error:
                remedy = as_flags(str(error)).replace("--prune", "--sparsity")
                raise FormatError(f"Cannot store {name} after pruning: {remedy}") from None
