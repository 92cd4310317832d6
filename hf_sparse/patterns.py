"""Checks tensors against N:M sparsity patterns."""

from typing import NamedTuple

import torch

from hf_sparse.bits.views import is_nonzero, row_chunks


class Violation(NamedTuple):
    """A group with too many nonzeros, by its row and first column."""

    row: int
    column: int
    nonzeros: int


def first_violation(matrix: torch.Tensor, kept: int, group: int) -> Violation | None:
    """The first run of `group` columns with more than `kept` nonzeros, in row-major order."""
    # A dense matrix fails in its first row, so look there before reading a whole chunk.
    for rows in (slice(0, 1), *row_chunks(matrix)):
        flags = is_nonzero(matrix[rows]).view(torch.uint8)
        counts = flags[:, ::group].clone()
        for i in range(1, group):
            counts += flags[:, i::group]
        if counts.numel() and counts.max() > kept:
            row, at = divmod(int((counts > kept).view(torch.uint8).argmax()), counts.shape[1])
            return Violation(rows.start + row, at * group, int(counts[row, at]))
    return None
