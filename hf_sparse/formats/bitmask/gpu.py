"""`bitmask` in Triton.

A warp takes one segment of a row at a time, and each thread one byte of its mask. A scan over the
warp tells a thread where its values start, so a warp's loads stay within about three lines.
"""

import triton
import triton.language as tl

from hf_sparse.formats.bitmask import layout
from hf_sparse.formats.bitmask.reference import encode
from hf_sparse.kernels.on_gpu.instructions import (
    count_ones,
    device_function,
    halves,
    pick_bytes,
    side_by_side,
    targets_ptx,
)
from hf_sparse.kernels.on_gpu.loads import load_starts, load_tile
from hf_sparse.kernels.on_gpu.tiles import TileReader

__all__ = ["decode", "encode", "multiply"]

PER_TILE = tl.constexpr(layout.PER_TILE)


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
    """The block's first value, and how far after it each row's next value is."""
    first = load_starts(sections[2], sections[3], row, cols, col, PER_TILE)
    starts = load_starts(sections[2], sections[3], (row + places)[:, None], cols, col, PER_TILE)
    return sections[0] + first, (starts - first).to(cols.dtype)


@device_function
def _take(values_ptr: tl.tensor, index: tl.tensor, flag: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where `flag` is set, the value at `index` and the next index; else zero and `index`."""
    present = flag != 0
    return tl.load(values_ptr + index, mask=present, other=0), index + present.to(index.dtype)


@device_function
def _take_16_bits(
    values_ptr: tl.tensor, index: tl.tensor, flag: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """As `_take`, as a word, in half the instructions."""
    return tl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b64 at; setp.ne.u32 p, $3, 0; mul.wide.s32 at, $1, 2;"
        " add.s64 at, at, $4; mov.b32 $0, 0; @p ld.global.nc.u16 $0, [at]; @p add.s32 $1, $1, 1; }",
        "=&r,=&r,1,r,l",
        [index, flag, values_ptr.to(tl.int64)],
        (tl.uint32, tl.int32),
        True,
        1,
    )


@triton.jit
def _counts_before(counts: tl.tensor) -> tl.tensor:
    """The exclusive scan of each row. Its sums stay under 256, so four rows share one scan."""
    shifts = 8 * tl.arange(0, 4)[:, None, None]
    packed = tl.sum(
        tl.reshape(counts, (4, counts.shape[0] // 4, counts.shape[1])) << shifts, axis=0
    )
    before = tl.cumsum(packed, axis=1) - packed
    return tl.reshape(before[None, :, :] >> shifts & 0xFF, counts.shape)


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
    values_ptr, starts = state
    mask = load_tile(sections[1], tl.cdiv(cols, 8), row, places, col >> 3, STEP // 8, 1, EVEN)
    flags = mask.to(tl.uint32)
    counts = count_ones(flags).to(tl.int32)
    index = starts + _counts_before(counts)
    parts: tl.tuple = ()
    if targets_ptx() and (values_ptr.dtype.element_ty == tl.int16 and cols.dtype == tl.int32):
        for i in tl.static_range(0, 8, 2):
            low, index = _take_16_bits(values_ptr, index, flags & 1 << i)
            high, index = _take_16_bits(values_ptr, index, flags & 2 << i)
            parts = parts + (pick_bytes(low, high, 0x5410),)
        tile = halves(side_by_side(parts, 2))
    else:
        for i in tl.static_range(8):
            value, index = _take(values_ptr, index, flags & 1 << i)
            parts = parts + (value,)
        tile = side_by_side(parts, 3)
    return tile, (values_ptr, starts + tl.sum(counts, axis=1, keep_dims=True))


_TYPES = {"values": None, "mask": tl.uint8, "offsets": tl.int16, "bases": tl.int64}
READER = TileReader(_open_rows, _read_tile, _TYPES, rows=64, ragged_rows=32, step=256)
decode, multiply = READER.decode, READER.multiply
