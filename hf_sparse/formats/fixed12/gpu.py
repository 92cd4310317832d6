"""`fixed12` in Triton. The table lives in four registers, and byte permutes look codes up in it."""

import torch
import triton
import triton.language as tl

from hf_sparse.formats.base import encode_on_cpu
from hf_sparse.kernels.on_gpu.exponents import ESCAPES, merge, padded_words
from hf_sparse.kernels.on_gpu.instructions import look_up, side_by_side
from hf_sparse.kernels.on_gpu.loads import load_tile, load_words
from hf_sparse.kernels.on_gpu.tiles import TileReader
from hf_sparse.kernels.plans import Sections


@triton.jit
def _open_rows(
    sections: tl.tuple,
    rows: tl.tensor,
    row: tl.tensor,
    places: tl.tensor,
    cols: tl.tensor,
    col: tl.tensor,
    VARIANT: tl.constexpr,
) -> tl.tuple:
    return load_words(sections[2], 4)


@triton.jit
def _read_tile(
    sections: tl.tuple,
    table: tl.tuple,
    row: tl.tensor,
    places: tl.tensor,
    cols: tl.tensor,
    col: tl.tensor,
    STEP: tl.constexpr,
    EVEN: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    codes_ptr, raw_ptr = sections[3], sections[4]
    codes = load_tile(codes_ptr, padded_words(cols, 4), row, places, col >> 3, STEP // 8, 1, EVEN)
    raw = load_tile(raw_ptr, padded_words(cols, 8), row, places, col >> 2, STEP // 4, 2, EVEN)
    return merge(side_by_side(look_up(table, codes), 1), raw, 8), table


_TYPES = ESCAPES | dict.fromkeys(("table", "codes", "raw"), tl.uint32)
READER = TileReader(_open_rows, _read_tile, _TYPES, rows=64, ragged_rows=64, step=128)
decode, multiply = READER.decode, READER.multiply


def encode(matrix: torch.Tensor) -> Sections:
    return encode_on_cpu(__package__, matrix)
