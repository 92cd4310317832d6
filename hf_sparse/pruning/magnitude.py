"""Magnitude pruning, which needs no calibration."""

import torch

from hf_sparse.bits.views import as_bits, magnitude_bits
from hf_sparse.patterns import Sparsity, make_mask


def prune_by_magnitude(matrix: torch.Tensor, sparsity: Sparsity) -> torch.Tensor:
    """A copy of the floating-point [outputs, inputs] `matrix` with its smallest weights at +0.0.

    A fraction applies to the matrix as a whole.
    """
    bits = as_bits(matrix.detach())
    # One buffer holds the magnitudes and then the result.
    pruned = bits.clone(memory_format=torch.contiguous_format)
    magnitudes = pruned.bitwise_and_(magnitude_bits(matrix.dtype)).view(matrix.dtype)
    dropped = make_mask(magnitudes, sparsity).logical_not_()
    return pruned.copy_(bits).masked_fill_(dropped, 0).view(matrix.dtype)
