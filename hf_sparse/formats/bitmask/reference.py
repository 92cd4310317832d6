"""`bitmask` in plain PyTorch: the specification that the kernels are tested against."""

from collections.abc import Sequence

import torch

from hf_sparse.bits import unpackbits
from hf_sparse.bits.views import as_bits, is_nonzero, row_chunks
from hf_sparse.formats.bitmask.layout import PER_TILE
from hf_sparse.formats.bitmask.mask import encode_mask
from hf_sparse.kernels.segments import segment_starts


def encode(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    values, mask, offsets, bases = encode_mask(matrix)
    filled = 0
    for chunk in row_chunks(matrix):
        kept = as_bits(matrix[chunk])[is_nonzero(matrix[chunk])]
        values[filled : filled + len(kept)] = kept
        filled += len(kept)
    return values, mask, offsets, bases


def decode(payloads: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    values, mask, offsets, bases = payloads
    rows, cols = out.shape
    present = unpackbits(mask, "little").view(rows, -1)[:, :cols]
    row_starts = segment_starts(offsets, bases, PER_TILE)[:, :1]
    as_bits(out).copy_(torch.where(present.bool(), values[row_starts + present.cumsum(1) - 1], 0))
