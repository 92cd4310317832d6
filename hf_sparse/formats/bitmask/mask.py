"""The half of `bitmask` encoding that all backends share: the mask and its index."""

import torch

from hf_sparse.bits import segment_packbits
from hf_sparse.bits.views import bits_dtype, ceil_div, is_nonzero, row_chunks
from hf_sparse.formats.bitmask.sizes import PADDING, PER_TILE
from hf_sparse.kernels.plans import Sections
from hf_sparse.kernels.segments import (
    build_index,
    count_ones_by_segment,
    segments_per_row,
    starts_of,
)


def encode_mask(matrix: torch.Tensor) -> Sections:
    """All four sections, with `values` padded but not yet filled."""
    rows, cols = matrix.shape
    mask = matrix.new_empty((rows, ceil_div(cols, 8)), dtype=torch.uint8)
    counts = matrix.new_empty((rows, segments_per_row(cols)), dtype=torch.int64)
    for chunk in row_chunks(matrix):
        flags = is_nonzero(matrix[chunk])
        row_bounds = torch.arange(len(flags) + 1, device=matrix.device) * cols
        mask[chunk] = segment_packbits(flags, row_bounds, "little")[0].view(len(flags), -1)
        counts[chunk] = count_ones_by_segment(mask[chunk])
    offsets, bases = build_index(starts_of(counts), PER_TILE)
    nonzeros = int(counts.sum())
    values = matrix.new_empty(nonzeros + PADDING, dtype=bits_dtype(matrix.dtype))
    values[nonzeros:] = 0
    return {"mask": mask, "offsets": offsets, "bases": bases, "values": values}
