"""Weights to measure on."""

import torch

from hf_sparse.formats import FORMATS
from hf_sparse.pruning.magnitude import prune_by_magnitude


def pruned_for(format: str, weight: torch.Tensor) -> torch.Tensor:
    """`weight` with the zeros that the format is meant for."""
    sparsity = FORMATS[format].typical_sparsity
    return weight if sparsity is None else prune_by_magnitude(weight, sparsity)


def normal_weight(rows: int, cols: int) -> torch.Tensor:
    """Normally distributed bf16, whose exponents are spread much as a trained layer's are."""
    generator = torch.Generator().manual_seed(0)
    return (torch.randn(rows, cols, generator=generator) * 0.02).bfloat16()
