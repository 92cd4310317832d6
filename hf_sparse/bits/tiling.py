"""Deals the segments of a matrix out to Triton programs, a block of them to each.

A block runs down (the same segment of consecutive rows) or across (consecutive segments of one
row). Either way its segments are evenly spaced, so no thread divides, and only the block's own
address needs 64 bits.
"""

import triton
import triton.language as tl

from hf_sparse.bits import segments
from hf_sparse.bits.views import ceil_div

SEGMENT = tl.constexpr(segments.SEGMENT)


def plan_blocks(rows: int, cols: int, block: int) -> tuple[int, bool]:
    """The number of programs, and whether their blocks run down."""
    per_row = segments.segments_per_row(cols)
    down, across = ceil_div(rows, block) * per_row, rows * ceil_div(per_row, block)
    if down <= across and block * (cols + segments.SEGMENT) < 1 << 31:
        return down, True
    return across, False


@triton.jit
def locate_block(
    rows: tl.tensor, cols: tl.tensor, BLOCK: tl.constexpr, DOWN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's first row and column, and the numbers of its segments.

    A place past the matrix's edge repeats the last real segment's number.
    """
    place = tl.arange(0, BLOCK)
    per_row = ((tl.cast(cols, tl.int64) + SEGMENT - 1) // SEGMENT).to(tl.int32)
    if DOWN:
        row = (tl.program_id(0) // per_row).to(tl.int64) * BLOCK
        first = tl.program_id(0) % per_row
        last_place = tl.minimum(rows - row, BLOCK).to(tl.int32) - 1
        numbers = row * per_row + first + tl.minimum(place, last_place) * per_row
    else:
        row = (tl.program_id(0) // tl.cdiv(per_row, BLOCK)).to(tl.int64)
        first = (tl.program_id(0) % tl.cdiv(per_row, BLOCK)).to(tl.int64) * BLOCK
        numbers = row * per_row + tl.minimum(first + place, per_row - 1)
    return row, first * SEGMENT, numbers


@triton.jit
def segment_items(
    matrix_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    items: tl.tensor,
    WEIGHTS_PER_ITEM: tl.constexpr,
    BLOCK: tl.constexpr,
    DOWN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to these `items` of each of the block's segments, and which are in the matrix.

    The matrix is [rows, width], and each of its items stands for WEIGHTS_PER_ITEM weights.
    """
    place, first = tl.arange(0, BLOCK)[:, None], col // WEIGHTS_PER_ITEM
    block_ptr = matrix_ptr + (row * width + first)
    if DOWN:
        live = place < tl.minimum(rows - row, BLOCK).to(tl.int32)
        return block_ptr + place * width + items[None, :], live & (items < width - first)[None, :]
    else:
        at = place * (SEGMENT // WEIGHTS_PER_ITEM) + items[None, :]
        return block_ptr + at, at < width - first


@triton.jit
def load_starts(
    offsets_ptr: tl.tensor, bases_ptr: tl.tensor, numbers: tl.tensor, PER_TILE: tl.constexpr
) -> tl.tensor:
    """Where these segments start, as int64."""
    tiles = numbers.to(tl.uint64) // PER_TILE
    return tl.load(bases_ptr + tiles) + tl.load(offsets_ptr + numbers).to(tl.uint16).to(tl.int64)
