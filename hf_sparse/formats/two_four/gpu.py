"""`2:4` in Triton. A thread takes one byte of positions and its four values."""

import triton
import triton.language as tl

from hf_sparse.formats.two_four.reference import encode
from hf_sparse.kernels.on_gpu.instructions import (
    alternate_columns,
    halves,
    pick_bytes,
    side_by_side,
)
from hf_sparse.kernels.on_gpu.loads import load_tile
from hf_sparse.kernels.on_gpu.tiles import TileReader

__all__ = ["decode", "encode", "multiply"]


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
    return ()


@triton.jit
def _spread_16_bits(first: tl.tensor, second: tl.tensor, codes: tl.tensor) -> tl.tensor:
    both = first.to(tl.uint16).to(tl.uint32) | second.to(tl.uint16).to(tl.uint32) << 16
    # A selector byte for each weight: 44 takes zeros, 10 the first value and 32 the second.
    selector = 0x44444444 ^ (0x54 << (codes << 3 & 24)) ^ (0x76 << (codes << 1 & 24))
    zero = tl.zeros(both.shape, tl.uint32)
    words = pick_bytes(both, zero, selector), pick_bytes(both, zero, selector >> 16)
    return halves(side_by_side(words, 1))


@triton.jit
def _spread(first: tl.tensor, second: tl.tensor, codes: tl.tensor) -> tl.tensor:
    weights: tl.tuple = ()
    for place in tl.static_range(4):
        otherwise = tl.where(codes >> 2 & 3 == place, second, tl.zeros(first.shape, first.dtype))
        weights = weights + (tl.where(codes & 3 == place, first, otherwise),)
    return side_by_side(weights, 2)


@triton.jit
def _read_tile(
    sections: tl.tuple,
    state: tl.tuple,
    row: tl.tensor,
    places: tl.tensor,
    cols: tl.tensor,
    col: tl.tensor,
    STEP: tl.constexpr,
    EVEN: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    values = load_tile(sections[0], cols // 2, row, places, col >> 1, STEP // 2, 4, EVEN)
    first, second = alternate_columns(values)
    pairs = load_tile(sections[1], tl.cdiv(cols, 8), row, places, col >> 3, STEP // 8, 1, EVEN)
    codes = side_by_side((pairs.to(tl.uint32), pairs.to(tl.uint32) >> 4), 1)
    if values.dtype == tl.int16:
        return _spread_16_bits(first, second, codes), state
    else:
        return _spread(first, second, codes), state


_TYPES = {"values": None, "positions": tl.uint8}
READER = TileReader(_open_rows, _read_tile, _TYPES, rows=64, ragged_rows=64, step=128)
decode, multiply = READER.decode, READER.multiply
