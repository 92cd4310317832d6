"""The stored form of `huffman`. docs/formats/bf16.md gives the reasons for it.

codes    int64 [words]           the symbols' codes, row-major, first bit highest, then zeros
table    int16 [128 or 256]      see code.py
offsets  int16 [rows, segments]  the bit at which each segment's codes start:
bases    int64 [tiles]           see kernels/segments.py
raw, escapes, escape_starts      see kernels/exponents.py
"""

import math
from collections.abc import Mapping, Sequence

import torch

from hf_sparse.bits.views import ceil_div
from hf_sparse.formats.base import ExponentFormat, Spec
from hf_sparse.formats.huffman.code import LONGEST_LIMIT, USUAL_LIMIT
from hf_sparse.kernels.segments import SEGMENT, index_shapes, segments_per_tile

WORD_BITS = 64
PER_TILE = segments_per_tile(LONGEST_LIMIT)


def code_words(bits: int) -> int:
    """With room for a decoder to read a quarter of a segment, and a window, past the end."""
    return ceil_div(bits + SEGMENT // 4 * LONGEST_LIMIT, WORD_BITS) + 2


class Huffman(ExponentFormat):
    name = "huffman"
    version = 1
    spare_bits = 2.0
    parts = ("codes", "table", "offsets", "bases", *ExponentFormat.parts)

    def least_nbytes(self, matrix: Spec, nonzeros: int) -> int:
        return math.prod(matrix.shape) * 9 // 8 + (2 << USUAL_LIMIT)

    def expected_specs(self, matrix: Spec, stored: Mapping[str, Spec]) -> Sequence[Spec]:
        rows, cols = matrix.shape
        limit = LONGEST_LIMIT if stored["table"].shape == (1 << LONGEST_LIMIT,) else USUAL_LIMIT
        offsets, bases = index_shapes(rows, cols, PER_TILE)
        return (
            Spec(torch.int64, (max(math.prod(stored["codes"].shape), code_words(rows * cols)),)),
            Spec(torch.int16, (1 << limit,)),
            Spec(torch.int16, offsets),
            Spec(torch.int64, bases),
            *super().expected_specs(matrix, stored),
        )

    def find_fault(self, payloads: Sequence[torch.Tensor], matrix: Spec) -> str | None:
        from hf_sparse.formats.huffman import checks  # Which imports numba.

        codes, table, offsets, bases = payloads[:4]
        fault = checks.find_fault(codes, table, offsets, bases, matrix.shape[1])
        return fault or super().find_fault(payloads, matrix)
