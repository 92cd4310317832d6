"""The stored form of `huffman`. code.py has the code, and docs/formats/bf16.md the reasons.

Each tier holds one step of every code that gets so far, in row-major order. So the n-th 3 of a
tier stands for the n-th field of the next.

    symbols   a d b g a e c a        the tables are (a b c), (d e f) and (g h ...)
    first     0 3 1 3 0 3 2 0
    second      0   3   1
    last            0

The payload `raw` is in kernels/exponents.py and kernels/planes.py. Its width tells which dtype is
stored, which may be narrower than the matrix's. The payload `data` is int64 [n, 4] or [n, 8]: its
width is the number of bits in a field of the last tier. Its sections are:

    first          int32 [rows, ceil(cols / 16)]  digit j of sixteen is at bit 4j, and digit 8 + j
                                                  at bit 4j + 2. Padding is digit 0.
    table          int32 [6]                      see code.py
    tier_offsets   int16 [2, blocks]              for each 2048 digits of `first`, the field at
    tier_bases     int64 [2, tiles]               which the second tier and the last go on, counted
                                                  from the tail's start: see kernels/segments.py
    escape_starts                                 see kernels/exponents.py
    tail           int64                          the escapes, the second tier, the last tier and
                                                  64 bytes of zeros, each from a new word

In the second tier and the last, the first field is lowest. The end of `first` lies in a block too.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from hf_sparse.bits.views import Spec, ceil_div, round_up
from hf_sparse.formats.base import FLOAT_DTYPES, ExponentFormat
from hf_sparse.formats.huffman.code import LAST_BITS, TABLE_BYTES, Code
from hf_sparse.formats.huffman.sizes import BLOCK, PER_TILE, SPARE_WORDS
from hf_sparse.kernels import exponents
from hf_sparse.kernels.exponents import GROUP
from hf_sparse.kernels.narrowing import nearest_raw_spec, raw_bits_in, raw_widths_for
from hf_sparse.kernels.planes import plane_sections, raw_widths_of
from hf_sparse.kernels.plans import DATA_WIDTH, OPEN, Plan, Section, Sections, Shapes

# For each field of a word of `first`, from the lowest on: the weight whose digit it holds.
FIRST_ORDER = tuple(field // 2 + field % 2 * 8 for field in range(GROUP))


def last_bits_of(plan: Plan) -> int:
    return plan.shapes[0][1]


def raw_bits_of(plan: Plan) -> int:
    return raw_bits_in(plan.matrix, plan.shapes[1])


def stored_dtype_of(plan: Plan) -> torch.dtype:
    return raw_widths_for(plan.matrix.dtype)[raw_bits_of(plan)]


def count_blocks(rows: int, cols: int) -> int:
    return rows * round_up(cols, GROUP) // BLOCK + 1


def assemble(
    code: Code, shared: Sections, tiers: Sequence[torch.Tensor], before: torch.Tensor
) -> Sections:
    """Returns all the sections, given those of kernels/exponents.py and the three tiers' bytes.

    `before` is [2, blocks]: how many fields of the second tier and the last precede each block.
    """
    # The arrays are small, and a call to NumPy costs a fraction of one to torch.
    escapes, second, last, fields = (t.cpu().numpy() for t in (shared["tail"], *tiers[1:], before))
    last_word = len(escapes) + ceil_div(len(second), 8)
    tail = np.zeros(last_word + ceil_div(len(last), 8) + SPARE_WORDS, np.int64)
    tail[: len(escapes)] = escapes
    tail[len(escapes) :].view(np.uint8)[: len(second)] = second
    tail[last_word:].view(np.uint8)[: len(last)] = last
    starts = fields + np.array([[32 * len(escapes)], [64 // code.last_bits * last_word]])
    bases = starts[:, ::PER_TILE].copy()
    offsets = starts - bases.repeat(PER_TILE, 1)[:, : starts.shape[1]]
    arrays = {
        "table": code.table.view(np.int32),
        "tier_offsets": offsets.astype(np.int16),
        "tier_bases": bases,
        "tail": tail,
        DATA_WIDTH: np.array([code.last_bits]),
    }
    first = tiers[0].view(torch.int32).view(shared["raw"].shape[0], -1)
    return {**shared, "first": first} | {name: torch.from_numpy(a) for name, a in arrays.items()}


class Huffman(ExponentFormat):
    name = "huffman"
    version = 2
    parts = ("data", "raw")
    dtypes = FLOAT_DTYPES
    fused_dtypes = (torch.bfloat16, torch.float16)
    narrows = True
    spare_bits = 1.0

    def least_nbytes(self, matrix: Spec, nonzeros: int) -> int:
        return math.prod(matrix.shape) * (raw_widths_of(matrix.dtype)[0] + 2) // 8

    def stored_dtype(self, plan: Plan) -> torch.dtype:
        return stored_dtype_of(plan)

    def section_specs(self, matrix: Spec, others: Shapes) -> dict[str, Spec]:
        rows, cols = matrix.shape
        blocks = count_blocks(rows, cols)
        return {
            "first": Spec(torch.int32, (rows, ceil_div(cols, GROUP))),
            "table": Spec(torch.int32, (TABLE_BYTES // 4,)),
            "tier_offsets": Spec(torch.int16, (2, blocks)),
            "tier_bases": Spec(torch.int64, (2, ceil_div(blocks, PER_TILE))),
            "escape_starts": exponents.escape_starts_spec(rows, cols),
            "tail": Spec(torch.int64, OPEN),
        }

    def other_sections(self, matrix: Spec, others: Shapes) -> dict[str, Section]:
        rows, cols = matrix.shape
        return plane_sections(rows, cols, raw_bits_in(matrix, others[0]))

    def expected_specs(self, matrix: Spec, stored: Mapping[str, Spec]) -> Sequence[Spec]:
        raw = nearest_raw_spec(matrix, stored["raw"], of_bfloat16=(8,))
        return self.data_spec(matrix, (), stored["data"]), raw

    def data_width(self, found: Spec) -> tuple[int, ...]:
        return next(((bits,) for bits in LAST_BITS if found.shape[1:] == (bits,)), LAST_BITS[:1])

    def find_section_fault(self, plan: Plan, sections: Sections) -> str | None:
        from hf_sparse.formats.huffman import checks  # It imports numba, which is slow to load.

        if raw_bits_of(plan) == exponents.FLOAT8_BITS and sections["escape_starts"][-1]:
            return "it has escapes, which 8-bit weights never have"
        fault = super().find_section_fault(plan, sections)
        return fault or checks.find_fault(plan, sections, last_bits_of(plan))
