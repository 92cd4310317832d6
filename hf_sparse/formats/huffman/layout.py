"""The stored form of `huffman`. docs/formats/huffman.md gives the reasons for it.

Swapping bits 15 and 7 of a bf16 splits it into two whole bytes:

    bf16      s e7 e6 e5 e4 e3 e2 e1 | e0 m6 m5 m4 m3 m2 m1 m0
    swapped  e0 e7 e6 e5 e4 e3 e2 e1 |  s m6 m5 m4 m3 m2 m1 m0
             symbol: Huffman-coded     raw: stored as it is

    raw      int32 [rows, ceil(cols / 4)]  the raw bytes, row-major, little-endian
    codes    int32 [words]                 the symbols' codes, row-major, first bit highest. Each
                                           tile starts on a word, and zeros pad the end.
    table    int16 [2**limit + 1]          see code.py; limit, the longest code, is 8 or 11
    offsets  int16 [rows, segments]        the bit at which each segment's codes start:
    bases    int64 [tiles]                 see bits/segments.py
"""

import math
from collections.abc import Mapping, Sequence

import torch

from hf_sparse.bits.segments import SEGMENT, index_shapes, segments_per_tile
from hf_sparse.bits.views import ceil_div
from hf_sparse.formats.base import Format, Spec
from hf_sparse.formats.huffman.code import LONG_LIMIT, SHORT_LIMIT, table_size

WORD_BITS = 32


def padding_words(limit: int) -> int:
    """Enough that a decoder can read a whole segment, and a window more, from any start."""
    return SEGMENT * limit // WORD_BITS + 3


class Huffman(Format):
    name = "huffman"
    version = 1
    parts = ("raw", "codes", "table", "offsets", "bases")
    dtypes = (torch.bfloat16,)
    keeps_negative_zero = True

    def least_nbytes(self, matrix: torch.Tensor) -> int:
        return matrix.numel() * 9 // 8 + 2 * table_size(SHORT_LIMIT)

    def expected_specs(self, matrix: Spec, stored: Mapping[str, Spec]) -> Sequence[Spec]:
        rows, cols = matrix.shape
        limit = LONG_LIMIT if stored["table"].shape == (table_size(LONG_LIMIT),) else SHORT_LIMIT
        fewest_words = ceil_div(rows * cols, WORD_BITS) + padding_words(limit)
        offsets, bases = index_shapes(rows, cols, segments_per_tile(limit))
        return (
            Spec(torch.int32, (rows, ceil_div(cols, 4))),
            Spec(torch.int32, (max(math.prod(stored["codes"].shape), fewest_words),)),
            Spec(torch.int16, (table_size(limit),)),
            Spec(torch.int16, offsets),
            Spec(torch.int64, bases),
        )
