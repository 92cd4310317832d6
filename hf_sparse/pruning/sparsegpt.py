"""SparseGPT (Frantar and Alistarh, 2023): prunes input by input, and lets the later weights of
each row make up for the error."""

import torch

from hf_sparse.bits.views import ceil_div
from hf_sparse.patterns import Groups, Pattern

_PANEL = 128  # Inputs whose errors reach the rest of the matrix in one product.
_DAMPINGS = (0.01, 0.1, 1.0, 10.0)  # Fractions of the Hessian's mean diagonal.


def prune_by_sparsegpt(
    matrix: torch.Tensor, hessian: torch.Tensor, pattern: Pattern
) -> torch.Tensor:
    """A pruned float32 copy of [outputs, inputs] `matrix`. `hessian` is x^T x of its inputs."""
    rows, cols = matrix.shape
    factor = _inverse_factor(hessian)
    weights = matrix.t().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    panel = ceil_div(_PANEL, pattern.width) * pattern.width
    for start in range(0, cols, panel):
        stop = min(start + panel, cols)
        own = slice(start, stop)
        errors = _prune_panel(
            weights[own], factor[own, own], pattern.for_columns(rows, start, stop)
        )
        weights[stop:].addmm_(factor[own, stop:].t(), errors, alpha=-1)
    return weights.t()


def _prune_panel(weights: torch.Tensor, factor: torch.Tensor, pattern: Pattern) -> torch.Tensor:
    """Prunes [inputs, outputs] `weights` in place, and returns each input's scaled error."""
    errors, pivots = torch.empty_like(weights), factor.diagonal()[:, None]
    # A group is decided as late as it can be. A fraction needs many weights to choose among.
    span = pattern.width if isinstance(pattern, Groups) else len(weights)
    for i in range(len(weights)):
        if i % span == 0:
            costs = (weights[i : i + span] / pivots[i : i + span]).square()
            dropped = ~pattern.mask(costs.t()).t()
        torch.div(weights[i] * dropped[i % span], pivots[i], out=errors[i])
        weights[i].masked_fill_(dropped[i % span], 0)
        weights[i + 1 :].addr_(factor[i, i + 1 :], errors[i], alpha=-1)
    return errors


def _inverse_factor(hessian: torch.Tensor) -> torch.Tensor:
    """Upper triangular U with U^T U = the damped Hessian's inverse, up to a constant.

    A Hessian is singular when an input is always zero, or there are fewer tokens than inputs.
    Damping mends both, and grows until rounding no longer defeats it.
    """
    scale = hessian.diagonal().mean().clamp(min=torch.finfo(hessian.dtype).tiny)
    identity = torch.eye(len(hessian), dtype=hessian.dtype, device=hessian.device)
    for damping in _DAMPINGS:
        # Factoring in reverse order spares inverting the Hessian itself.
        damped = hessian.flip(0, 1).div_(scale).add_(identity, alpha=damping)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            return torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)
    raise ValueError("Its Hessian cannot be factored. Give more calibration data, or use wanda.")
