"""What to measure on: weights, and the matmuls that each format has."""

import torch

from hf_sparse.formats import FORMATS
from hf_sparse.nn.functional import EXACT, FUSED
from hf_sparse.nn.fused import fuses_on
from hf_sparse.pruning.magnitude import prune_by_magnitude


def matmuls_of(format: str, device: torch.device) -> tuple[str, ...]:
    return (EXACT, FUSED) if fuses_on(FORMATS[format], device) else (EXACT,)


def pruned_for(format: str, weight: torch.Tensor) -> torch.Tensor:
    """`weight` with the zeros that the format is meant for."""
    sparsity = FORMATS[format].typical_sparsity
    return weight if sparsity is None else prune_by_magnitude(weight, sparsity)


def normal_weight(rows: int, cols: int) -> torch.Tensor:
    """Normally distributed bf16, whose exponents are spread much as a trained layer's are."""
    generator = torch.Generator().manual_seed(0)
    return (torch.randn(rows, cols, generator=generator) * 0.02).bfloat16()
