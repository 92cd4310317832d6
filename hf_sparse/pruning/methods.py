"""Prunes a model's layers block by block. Each block sees what the pruned ones before it give."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn

from hf_sparse.patterns import Pattern
from hf_sparse.pruning.magnitude import prune_by_magnitude
from hf_sparse.pruning.observers import HessianObserver, NormObserver, matrix_of
from hf_sparse.pruning.refine import fit_block
from hf_sparse.pruning.replay import Block, Call, Replay, running_order
from hf_sparse.pruning.samples import Sample, check_tokens
from hf_sparse.pruning.sparsegpt import prune_by_sparsegpt
from hf_sparse.pruning.workbench import Workbench

MAGNITUDE, WANDA, SPARSEGPT, REFINE = METHODS = ("magnitude", "wanda", "sparsegpt", "refine")

Layers = Mapping[str, nn.Module]


def prune_uncalibrated(
    layers: Layers, pattern: Pattern, device: torch.device | None
) -> Iterator[str]:
    """Yields each layer's name once it is pruned."""
    for name, layer in layers.items():
        matrix = matrix_of(layer)
        matrix.copy_(prune_by_magnitude(matrix.to(device), pattern))
        yield name


def prune_calibrated(
    model: nn.Module,
    blocks: Mapping[Block, Layers],
    method: str,
    pattern: Pattern,
    samples: Sequence[Sample],
    device: torch.device | None,
) -> Iterator[str]:
    """Yields each layer's name once it is pruned. A layer that no sample reaches is left alone."""
    if not any(blocks.values()):  # There is nothing to prune, and perhaps nothing to run.
        return
    for sample in samples:
        check_tokens(model, sample)
    order = running_order(model, list(blocks), samples[0])
    while order and not blocks[order[-1]]:
        order.pop()
    pruned, dense = Replay(model, samples), Replay(model, samples)
    for block in order:
        calls = pruned.calls(block)
        dense_calls = dense.calls(block) if method == REFINE else []
        with Workbench(block.module, blocks[block], device) as bench:
            targets = bench.outputs(dense_calls)
            dense.finish(block, targets)
            del dense_calls
            names = _FIRST_STEPS[method](bench, calls, pattern)
            if method == REFINE and names:
                fit_block(bench, names, calls, targets)
            bench.commit(names)
            pruned.finish(block, [] if block is order[-1] else bench.outputs(calls))
        del calls
        yield from names


def _wanda(bench: Workbench, calls: Sequence[Call], pattern: Pattern) -> list[str]:
    """Sun et al., 2023: a weight's score is its magnitude times its input's norm, row by row."""
    observers = bench.observe(NormObserver, calls)
    for name, observer in observers.items():
        matrix = matrix_of(bench.layers[name])
        scores = matrix.abs() * _finite(name, observer.squared_norms).sqrt()
        matrix.masked_fill_(~pattern.mask(scores, by_row=True), 0)
    return list(observers)


def _sparsegpt(bench: Workbench, calls: Sequence[Call], pattern: Pattern) -> list[str]:
    observers = bench.observe(HessianObserver, calls)
    for name, observer in observers.items():
        matrix = matrix_of(bench.layers[name])
        matrix.copy_(prune_by_sparsegpt(matrix, _finite(name, observer.hessian), pattern))
    return list(observers)


_FIRST_STEPS = {WANDA: _wanda, SPARSEGPT: _sparsegpt, REFINE: _sparsegpt}


def _finite(name: str, statistic: torch.Tensor) -> torch.Tensor:
    if not statistic.isfinite().all():
        raise ValueError(
            f"The inputs of {name} hold infinity or NaN. If the model is float16, load it as "
            "bfloat16 or float32. The blocks before it are already pruned."
        )
    return statistic
