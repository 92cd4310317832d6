"""The stored form of `bitmask`.

weights   a 0 0 b 0 c 0 0 | d 0
mask      1 0 0 1 0 1 0 0 | 1 0 (0 0 0 0 0 0)   = 0x29 0x01
values    a b c d (0 0 0 0 0 0 0 0)

values   [nonzeros + 8]                the nonzeros' bits, row-major, as integers of their
                                       width, then zeros, so that a decoder may read ahead
mask     uint8 [rows, ceil(cols / 8)]  one bit a weight, first weight lowest
offsets  int16 [rows, segments]        the number of nonzeros before each segment:
bases    int64 [tiles]                 see kernels/segments.py
"""

import math
from collections.abc import Mapping, Sequence

import torch

from hf_sparse.backend import load_kernels
from hf_sparse.bits.views import bits_dtype, ceil_div
from hf_sparse.formats.base import SparseFormat, Spec
from hf_sparse.kernels.segments import (
    build_index,
    count_ones_by_segment,
    index_shapes,
    segments_per_tile,
    starts_of,
)

PADDING = 8
PER_TILE = segments_per_tile(1)


class Bitmask(SparseFormat):
    name = "bitmask"
    version = 1
    parts = ("values", "mask", "offsets", "bases")
    typical_sparsity = 0.5

    def least_nbytes(self, matrix: Spec, nonzeros: int) -> int:
        return nonzeros * matrix.dtype.itemsize + math.prod(matrix.shape) // 8

    def expected_specs(self, matrix: Spec, stored: Mapping[str, Spec]) -> Sequence[Spec]:
        rows, cols = matrix.shape
        nonzeros = min(max(math.prod(stored["values"].shape) - PADDING, 0), rows * cols)
        offsets, bases = index_shapes(rows, cols, PER_TILE)
        return (
            Spec(bits_dtype(matrix.dtype), (nonzeros + PADDING,)),
            Spec(torch.uint8, (rows, ceil_div(cols, 8))),
            Spec(torch.int16, offsets),
            Spec(torch.int64, bases),
        )

    def count_values(self, places: Sequence[torch.Tensor], matrix: Spec) -> int | None:
        from hf_sparse.formats.bitmask import checks  # Which imports numba.

        mask, offsets, bases = (part.numpy() for part in places)
        count, last_bits = checks.count_values(mask, offsets, bases), matrix.shape[1] % 8
        has_stray_bits = last_bits and (mask[:, -1] >> last_bits).any()
        return None if count < 0 or has_stray_bits else count + PADDING

    def values_before(
        self, places: Sequence[torch.Tensor], rows: torch.Tensor, cols: int
    ) -> torch.Tensor:
        _, offsets, bases = places
        return bases[rows * offsets.shape[1] // PER_TILE] + (offsets[rows, 0].long() & 0xFFFF)

    def expand(self, values: torch.Tensor, mask: torch.Tensor, out: torch.Tensor) -> None:
        """Decodes on the CPU from a mask, and exactly as many integers as it has bits set."""
        index = build_index(starts_of(count_ones_by_segment(mask)), PER_TILE)
        payloads = (torch.cat([values, values.new_zeros(PADDING)]), mask, *index)
        load_kernels(self.package, "cpu").decode(payloads, out)
