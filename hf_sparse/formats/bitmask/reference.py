"""`bitmask` in plain PyTorch: the specification that the kernels are tested against."""

from collections.abc import Sequence

import torch

from hf_sparse.bits import unpackbits
from hf_sparse.bits.views import as_bits, is_nonzero, row_chunks
from hf_sparse.formats.bitmask.mask import encode_mask
from hf_sparse.formats.bitmask.sizes import PER_TILE
from hf_sparse.kernels.plans import Plan, Sections
from hf_sparse.kernels.segments import segment_starts


def encode(matrix: torch.Tensor) -> Sections:
    sections = encode_mask(matrix)
    filled = 0
    for chunk in row_chunks(matrix):
        kept = as_bits(matrix[chunk])[is_nonzero(matrix[chunk])]
        sections["values"][filled : filled + len(kept)] = kept
        filled += len(kept)
    return sections


def decode(plan: Plan, payloads: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    sections = plan.views(payloads)
    values, mask, offsets, bases = (sections[n] for n in ("values", "mask", "offsets", "bases"))
    rows, cols = out.shape
    present = unpackbits(mask, "little").view(rows, -1)[:, :cols]
    row_starts = segment_starts(offsets, bases, PER_TILE)[:, :1]
    as_bits(out).copy_(torch.where(present.bool(), values[row_starts + present.cumsum(1) - 1], 0))
