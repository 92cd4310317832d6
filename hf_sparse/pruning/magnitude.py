"""Magnitude pruning. Among equal magnitudes the earlier weight stays, on every device."""

import torch

from hf_sparse.bits.views import as_bits, row_chunks

TWO_FOUR = "2:4"


def check_sparsity(sparsity: object) -> float | str:
    """`sparsity`, if it is "2:4" or a fraction."""
    if isinstance(sparsity, str) and sparsity == TWO_FOUR:
        return sparsity
    if isinstance(sparsity, int | float) and not isinstance(sparsity, bool) and 0 <= sparsity < 1:
        return float(sparsity)
    raise ValueError(
        f'Cannot prune to {sparsity!r}. Give "2:4", or the fraction of zeros, from 0 to below 1.'
    )


def why_unprunable(matrix: torch.Tensor, sparsity: float | str) -> str | None:
    if sparsity == TWO_FOUR and matrix.shape[1] % 4:
        return f"its input width, {matrix.shape[1]}, is not a multiple of 4"
    return None


def prune_by_magnitude(matrix: torch.Tensor, sparsity: float | str) -> torch.Tensor:
    """A copy of the floating-point [outputs, inputs] `matrix` with its smallest weights at +0.0.

    A fraction applies to the matrix as a whole; "2:4" to each group of four inputs.
    """
    pruned = matrix.clone(memory_format=torch.contiguous_format)
    if isinstance(sparsity, str):
        _prune_two_of_four(pruned)
    else:
        _prune_smallest(pruned, round(sparsity * pruned.numel()))
    return pruned


def _ranks(weights: torch.Tensor) -> torch.Tensor:
    """Integers that order as the magnitudes do, with NaN above infinity."""
    bits = as_bits(weights)
    return bits & torch.iinfo(bits.dtype).max


def _prune_two_of_four(matrix: torch.Tensor) -> None:
    for rows in row_chunks(matrix):
        groups = matrix[rows].unflatten(1, (-1, 4))
        ranks = _ranks(groups)
        for i in range(4):
            own = ranks[..., i]
            rivals = [ranks[..., j] >= own if j < i else ranks[..., j] > own for j in range(4)]
            beaten_by = torch.stack(rivals).sum(0, dtype=torch.uint8)
            as_bits(groups)[..., i].masked_fill_(beaten_by >= 2, 0)


def _prune_smallest(matrix: torch.Tensor, count: int) -> None:
    def count_below(rank: int) -> int:
        below = ((_ranks(matrix[rows]) < rank).count_nonzero() for rows in row_chunks(matrix))
        return int(sum(below))

    # Finding the cut-off bit by bit needs no sort, and no temporary of the matrix's size.
    cutoff = 0
    for bit in reversed(range(8 * matrix.itemsize - 1)):
        if count_below(cutoff | 1 << bit) <= count:
            cutoff |= 1 << bit
    ties_to_drop = count - count_below(cutoff)
    for rows in reversed(list(row_chunks(matrix))):
        weights = as_bits(matrix[rows]).view(-1)
        ranks = _ranks(weights)
        ties = (ranks == cutoff).nonzero().flatten()
        dropped = ties[max(0, len(ties) - ties_to_drop) :]
        weights.masked_fill_(ranks < cutoff, 0).index_fill_(0, dropped, 0)
        ties_to_drop -= len(dropped)
