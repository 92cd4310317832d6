"""Raw bytes and escapes in Triton. kernels/exponents.py describes them."""

import triton
import triton.language as tl

from hf_sparse.kernels import exponents
from hf_sparse.kernels.on_gpu.instructions import halves, pick_bytes, side_by_side
from hf_sparse.kernels.on_gpu.loads import load_tile
from hf_sparse.kernels.on_gpu.products import dot

CHUNK = tl.constexpr(exponents.CHUNK)
WRITTEN_AT_ONCE = tl.constexpr(128)
MULTIPLIED_AT_ONCE = tl.constexpr(32)


@triton.jit
def merge_with_raw(
    symbols: tl.tensor,
    raw_ptr: tl.tensor,
    row: tl.tensor,
    places: tl.tensor,
    cols: tl.tensor,
    col: tl.tensor,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """The tile of weights whose symbols these are, four to a word."""
    width = tl.cdiv(cols, 8) * 2
    raw = load_tile(raw_ptr, width, row, places, col >> 2, symbols.shape[1], 2, EVEN)
    difference = (symbols ^ raw.to(tl.uint32)) & 0x80808080
    high, low = symbols ^ difference, raw.to(tl.uint32) ^ difference
    return halves(side_by_side((pick_bytes(low, high, 0x5140), pick_bytes(low, high, 0x7362)), 1))


@triton.jit
def _bounds(
    escapes: tl.tuple, row: tl.tensor, height: tl.tensor, cols: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A range of the list that holds all the escapes of these rows, and perhaps others."""
    first, end = row * cols // CHUNK, tl.cdiv((row + height) * cols, CHUNK)
    return tl.load(escapes[1] + first), tl.load(escapes[1] + end)


@triton.jit
def _read(
    escapes: tl.tuple,
    at: tl.tensor,
    end: tl.tensor,
    row: tl.tensor,
    height: tl.tensor,
    cols: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each escape's position from the start of `row`, its bits, and whether it is in the rows."""
    entries = tl.load(escapes[0] + at, mask=at < end, other=-1)
    position = (entries >> 16) - row * cols
    inside = (position >= 0) & (position < height * cols)
    return position.to(cols.dtype), entries.to(tl.int16), inside


@triton.jit
def write_escapes(
    escapes: tl.tuple,
    row: tl.tensor,
    height: tl.tensor,
    cols: tl.tensor,
    first_col: tl.tensor,
    end_col: tl.tensor,
    out_ptr: tl.tensor,
) -> None:
    """Corrects the block that this program has just written. `out_ptr` is at `row`."""
    at, end = _bounds(escapes, row, height, cols)
    tl.debug_barrier()  # Another thread wrote the zero that an escape replaces.
    while at < end:
        entries = at + tl.arange(0, WRITTEN_AT_ONCE)
        position, bits, inside = _read(escapes, entries, end, row, height, cols)
        own = inside & (position % cols >= first_col) & (position % cols < end_col)
        tl.store(out_ptr + position, bits, mask=own)
        at += WRITTEN_AT_ONCE


@triton.jit
def multiply_escapes(
    escapes: tl.tuple,
    row: tl.tensor,
    height: tl.tensor,
    cols: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    x_ptr: tl.tensor,
    batch: tl.tensor,
    sums: tl.tensor,
) -> tl.tensor:
    """Adds the escapes' terms, as tiles with a column for each. The splits take tiles in turn."""
    at, end = _bounds(escapes, row, height, cols)
    at += split * MULTIPLIED_AT_ONCE
    places, items = tl.arange(0, sums.shape[0])[:, None], tl.arange(0, sums.shape[1])[None, :]
    while at < end:
        entries = at + tl.arange(0, MULTIPLIED_AT_ONCE)
        position, bits, inside = _read(escapes, entries, end, row, height, cols)
        in_row = inside[None, :] & ((position // cols)[None, :] == places)
        wanted = inside[:, None] & (items < batch)
        x = tl.load(x_ptr + items * cols + (position % cols)[:, None], mask=wanted, other=0)
        sums = dot(tl.where(in_row, bits[None, :], 0).to(tl.int16), x, sums)
        at += splits * MULTIPLIED_AT_ONCE
    return sums
