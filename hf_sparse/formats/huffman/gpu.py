"""`huffman` in Triton.

Each thread decodes one row, 64 symbols at a time. The symbols then change threads through shared
memory, while they are still one byte each, so that the raw bytes are loaded in whole sectors.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from hf_sparse.formats.base import encode_on_cpu
from hf_sparse.formats.huffman import layout
from hf_sparse.formats.huffman.code import limit_of
from hf_sparse.kernels.on_gpu.exponents import merge_with_raw
from hf_sparse.kernels.on_gpu.instructions import (
    device_function,
    funnel_left,
    funnel_left_up_to_32,
    look_up,
    pick_bytes,
    side_by_side,
    targets_ptx,
)
from hf_sparse.kernels.on_gpu.loads import load_starts
from hf_sparse.kernels.on_gpu.tiles import Arguments, TileReader
from hf_sparse.kernels.runs import Runs

PER_TILE = tl.constexpr(layout.PER_TILE)


@triton.jit
def open_rows(
    payloads: tl.tuple, row: tl.tensor, places: tl.tensor, cols: tl.tensor, col: tl.tensor
) -> tl.tuple:
    """For each row: the two words that hold its next bits, their index, and the bit's position."""
    start = load_starts(payloads[2], payloads[3], row + places, cols, col, PER_TILE)
    words_ptr, index = payloads[0] + (start >> 6), tl.zeros(places.shape, tl.int32)
    return words_ptr, index, tl.load(words_ptr), tl.load(words_ptr + 1), start.to(tl.uint32)


@device_function
def next_64_bits(word: tl.tensor, following: tl.tensor, position: tl.tensor) -> tl.tuple:
    in_low_half = position & 32 != 0
    first = tl.where(in_low_half, word.to(tl.uint32), (word >> 32).to(tl.uint32))
    second = tl.where(in_low_half, (following >> 32).to(tl.uint32), word.to(tl.uint32))
    third = tl.where(in_low_half, following.to(tl.uint32), (following >> 32).to(tl.uint32))
    return funnel_left(first, second, position), funnel_left(second, third, position)


@device_function
def next_word(
    words_ptr: tl.tensor, index: tl.tensor, word: tl.tensor, following: tl.tensor, due: tl.tensor
) -> tl.tuple:
    """Moves on where `due` is nonzero. Each thread's load costs a line, so none is wasted."""
    if targets_ptx():
        return tl.inline_asm_elementwise(
            "{ .reg .pred p; .reg .b64 at; setp.ne.u32 p, $6, 0; @p add.s32 $0, $0, 1;"
            " @p mov.b64 $1, $2; mul.wide.s32 at, $0, 8; add.s64 at, at, $7;"
            " @p ld.global.nc.b64 $2, [at+8]; }",
            "=&r,=&l,=&l,0,1,2,r,l",
            [index, word, following, due, words_ptr.to(tl.int64)],
            (tl.int32, tl.int64, tl.int64),
            True,
            1,
        )
    else:
        moves = due != 0
        index += moves.to(tl.int32)
        loaded = tl.load(words_ptr + index + 1, mask=moves, other=0)
        return index, tl.where(moves, following, word), tl.where(moves, loaded, following)


@device_function
def _four_symbols(table_ptr: tl.tensor, unused_bits: tl.tensor, window: tl.tensor) -> tl.tuple:
    """A word of the window's first four symbols, and their length in the low byte of another."""
    first = look_up(table_ptr, window >> unused_bits)
    window = funnel_left(window, window, first)
    second = look_up(table_ptr, window >> unused_bits)
    window = funnel_left(window, window, second)
    third = look_up(table_ptr, window >> unused_bits)
    fourth = look_up(table_ptr, funnel_left(window, window, third) >> unused_bits)
    pairs = pick_bytes(first, second, 0x0051), pick_bytes(third, fourth, 0x0051)
    return pick_bytes(pairs[0], pairs[1], 0x5410), first + second + third + fourth


@triton.jit
def read_tile(
    payloads: tl.tuple,
    state: tl.tuple,
    row: tl.tensor,
    places: tl.tensor,
    cols: tl.tensor,
    col: tl.tensor,
    STEP: tl.constexpr,
    EVEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    tl.static_assert(STEP == 64)
    words_ptr, index, word, following, position = state
    unused_bits = tl.cast(32 - payloads[5], tl.uint32)
    words: tl.tuple = ()
    for _ in tl.static_range(8):
        high, low = next_64_bits(word, following, position)
        first, first_bits = _four_symbols(payloads[1], unused_bits, high)
        window = funnel_left_up_to_32(high, low, first_bits & 0xFF)
        second, second_bits = _four_symbols(payloads[1], unused_bits, window)
        words = words + (first, second)
        before, position = position, position + first_bits + second_bits
        index, word, following = next_word(
            words_ptr, index, word, following, (position ^ before) & 64
        )
    tile = merge_with_raw(side_by_side(words, 4), payloads[4], row, places, cols, col, EVEN)
    return tile, (words_ptr, index, word, following, position)


READER = TileReader(open_rows, read_tile, rows=128, ragged_rows=128, step=64)


def encode(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return encode_on_cpu(__package__, matrix)


def _arguments(payloads: Sequence[torch.Tensor]) -> tuple[Arguments, Arguments]:
    return (*payloads[:5], limit_of(payloads[1])), tuple(payloads[5:])


def decode(payloads: Sequence[torch.Tensor], out: torch.Tensor, runs: Runs | None = None) -> None:
    READER.decode(*_arguments(payloads), out, runs)


def multiply(
    payloads: Sequence[torch.Tensor], x: torch.Tensor, bias: torch.Tensor | None, rows: int
) -> torch.Tensor:
    return READER.multiply(*_arguments(payloads), x, bias, rows)
