"""Masks, checks and random tensors, for any shape and any spelling of a pattern."""

from collections.abc import Sequence

import torch

from hf_sparse.bits.views import dtype_name, is_nonzero, matrix_shape
from hf_sparse.patterns.kinds import Pattern, Violation
from hf_sparse.patterns.parsing import Sparsity, parse_sparsity


def make_mask(scores: torch.Tensor, sparsity: Sparsity, by_row: bool = False) -> torch.Tensor:
    """True for the highest scores that the pattern lets stay. Among equals the earlier stays.

    A fraction applies to the whole tensor, or with `by_row` to each row. A block's score is a sum.
    """
    pattern = _fitting(sparsity, scores.shape)
    if not scores.numel():
        return torch.empty_like(scores, dtype=torch.bool)
    matrix = scores.detach().resolve_neg().reshape(matrix_shape(scores.shape))
    return pattern.mask(matrix, by_row).view(scores.shape)


def first_violation(tensor: torch.Tensor, sparsity: Sparsity) -> Violation | None:
    """None if `tensor` has the pattern's zeros, or more. -0.0 counts as zero."""
    pattern = _fitting(sparsity, tensor.shape)
    matrix = tensor.detach().reshape(matrix_shape(tensor.shape))
    return pattern.first_violation(matrix) if matrix.numel() else None


def random_sparse(
    shape: Sequence[int],
    sparsity: Sparsity,
    seed: int = 0,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str | None = None,
) -> torch.Tensor:
    """Normally distributed values with exactly the pattern's zeros, the same on every device."""
    if not dtype.is_floating_point:
        raise TypeError(f"random_sparse makes floating-point tensors, not {dtype_name(dtype)}.")
    generator = torch.Generator().manual_seed(seed)
    scores = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
    values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    values[~is_nonzero(values.to(dtype))] = torch.finfo(dtype).tiny
    sparse = values.masked_fill_(~make_mask(scores, sparsity), 0).to(dtype)
    return sparse.to(torch.get_default_device() if device is None else device)


def _fitting(sparsity: Sparsity, shape: Sequence[int]) -> Pattern:
    pattern = parse_sparsity(sparsity)
    if reason := pattern.why_unfit(*matrix_shape(shape)):
        raise ValueError(
            f"A tensor of shape {list(shape)} cannot be {pattern.setting}: {reason}. Inputs run "
            "along the last axis, so transpose a Conv1D's weight. A plain fraction fits any shape."
        )
    return pattern
