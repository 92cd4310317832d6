"""The half of `bitmask` encoding that all backends share: the mask and its index."""

import itertools

import torch

from hf_sparse.bits import segment_packbits
from hf_sparse.bits.views import bits_dtype, ceil_div, chunk_length, is_nonzero, row_chunks
from hf_sparse.formats.bitmask.sizes import PADDING, PER_TILE
from hf_sparse.kernels.plans import Sections
from hf_sparse.kernels.segments import SEGMENT, build_index, count_ones_by_segment, segments_per_row


def encode_mask(matrix: torch.Tensor) -> Sections:
    """All four sections, with `values` padded but not yet filled."""
    rows, cols = matrix.shape
    mask = matrix.new_empty((rows, ceil_div(cols, 8)), dtype=torch.uint8)
    counts = matrix.new_empty((rows, segments_per_row(cols)), dtype=torch.int16)
    total, width = matrix.new_zeros((), dtype=torch.int64), chunk_length(SEGMENT)
    for chunk, start in itertools.product(row_chunks(matrix), range(0, cols, width)):
        end = start + width
        flags = is_nonzero(matrix[chunk, start:end])
        row_bounds = torch.arange(len(flags) + 1, device=matrix.device) * flags.shape[1]
        packed = segment_packbits(flags, row_bounds, "little")[0].view(len(flags), -1)
        mask[chunk, start // 8 : end // 8] = packed
        counts[chunk, start // SEGMENT : end // SEGMENT] = own = count_ones_by_segment(packed)
        total += own.sum()
    offsets, bases = build_index(counts, PER_TILE)
    nonzeros = int(total)
    values = matrix.new_empty(nonzeros + PADDING, dtype=bits_dtype(matrix.dtype))
    values[nonzeros:] = 0
    return {"mask": mask, "offsets": offsets, "bases": bases, "values": values}
