"""`huffman` in numba.

A piece of the matrix is decoded from the last tier up. Each step makes a vector of symbols from
its digits: it looks up 0, 1 and 2, and fills the 3s from the symbols of the tier below.
"""

from typing import Any

import numpy as np

from hf_sparse.formats.huffman.code import ONWARD
from hf_sparse.formats.huffman.counting import count_onward, index_entry
from hf_sparse.formats.huffman.cpu_encode import encode
from hf_sparse.formats.huffman.layout import FIRST_ORDER
from hf_sparse.formats.huffman.sizes import BLOCK
from hf_sparse.kernels.exponents import GROUP, SWAPPED_BITS
from hf_sparse.kernels.on_cpu.decoders import COLS, DATA_WIDTH, RowDecoder, Source, section
from hf_sparse.kernels.on_cpu.intrinsics import count_ones, prefetch, stack_array
from hf_sparse.kernels.on_cpu.merging import (
    look_up_nibbles,
    merge_one,
    store_merged,
    widen_raw,
    write_escapes,
)
from hf_sparse.kernels.on_cpu.processor import EXPANDS, VECTOR_BYTES
from hf_sparse.kernels.on_cpu.shuffles import load_expanded, shuffle_bytes
from hf_sparse.kernels.on_cpu.threads import inner_kernel
from hf_sparse.kernels.on_cpu.vectors import (
    BYTES,
    WORDS,
    choose,
    equal,
    load,
    load_repeated_neighbours,
    load_repeated_words,
    load_sixteens,
    store,
    top_bits,
    view,
)

__all__ = ["decode", "encode"]

u64 = np.uint64  # Unsigned indices spare numba its check for negative ones.

_SECTIONS = "first", "table", "tier_offsets", "tier_bases", "tail", "raw", "escape_starts"
_FIRST, _TABLE, _OFFSETS, _BASES, _TAIL, _RAW, _ESCAPE_STARTS = range(len(_SECTIONS))

_PIECE = 4 * BLOCK  # The longest is one block more.
_BUFFER = _PIECE + BLOCK + 4 * 64  # Each tier may be decoded from a little before to a vector past.
_AHEAD = 4096  # How many weights ahead to ask for memory.
_SWAPPED_FOR_8, _SWAPPED_FOR_7 = SWAPPED_BITS[8], SWAPPED_BITS[7]


def _for_each_sixteen(values: Any, dtype: Any = np.uint8) -> np.ndarray:
    return np.tile(np.array(values, dtype), 4)


# Shifting four copies of a word leaves its field f in byte f % 4 * 4 + f // 4.
_SHIFTS = _for_each_sixteen([0, 2, 4, 6], np.uint32)
_SECOND_PLACES = _for_each_sixteen([field % 4 * 4 + field // 4 for field in range(GROUP)])
_FIRST_FIELDS = np.argsort(FIRST_ORDER)
_FIRST_PLACES = _for_each_sixteen(_SECOND_PLACES[_FIRST_FIELDS])
# These carry a running count from each four bytes to the next four, and from eight to eight.
_CARRY_FOUR = _for_each_sixteen([128] * 4 + [3] * 4 + [128] * 4 + [11] * 4)
_CARRY_EIGHT = _for_each_sixteen([128] * 8 + [7] * 8)


@inner_kernel
def _read_digits(tier: np.ndarray, at: int, places: np.ndarray) -> Any:
    """A vector of the digits from byte `at` on."""
    shifted = load_repeated_neighbours(tier, at, 4) >> load(_SHIFTS, 0, WORDS)
    return shuffle_bytes(view(shifted, BYTES) & 3, load(places, 0, BYTES))


@inner_kernel
def _expand_natively(digits: Any, table: Any, below: np.ndarray, at: int) -> tuple[Any, int]:
    """The symbols of these digits, and where the next one of the tier below is."""
    flags = top_bits(equal(digits, ONWARD))
    return load_expanded(below, at, flags, shuffle_bytes(table, digits)), at + count_ones(flags)


@inner_kernel
def _expand_by_counting(digits: Any, table: Any, below: np.ndarray, at: int) -> tuple[Any, int]:
    """The same for 32 digits. Within each sixteen, the n-th 3 picks the n-th symbol."""
    is_onward = equal(digits, ONWARD)
    flags = top_bits(is_onward)
    counts = view(view(is_onward & 1, WORDS) * 0x01010101, BYTES)
    counts = counts + shuffle_bytes(counts, load(_CARRY_FOUR, 0, BYTES))
    counts = counts + shuffle_bytes(counts, load(_CARRY_EIGHT, 0, BYTES))
    deeper = shuffle_bytes(load_sixteens(below, at, count_ones(flags & 0xFFFF)), counts + is_onward)
    return choose(is_onward, deeper, shuffle_bytes(table, digits)), at + count_ones(flags)


_expand = _expand_natively if EXPANDS else _expand_by_counting


@inner_kernel
def _seek(source: Source, position: int) -> tuple[int, int]:
    """The fields at which the second tier and the last go on from this digit of the first."""
    offsets, bases = section(source, _OFFSETS, np.uint16), section(source, _BASES, np.int64)
    second, last = index_entry(offsets, bases, position // BLOCK)
    skipped = count_onward(section(source, _FIRST, np.uint8), position // BLOCK * BLOCK, position)
    tail = section(source, _TAIL, np.uint8)
    return second + skipped, last + count_onward(tail, second, second + skipped)


@inner_kernel
def _decode_lower_tiers(
    source: Source, start: tuple[int, int], end: tuple[int, int], out: np.ndarray
) -> int:
    """Writes the symbols of the second tier between two places. Returns where the first is."""
    tail, table = section(source, _TAIL, np.uint8), section(source, _TABLE, np.uint8)
    second = start[0] & ~3  # Decoding starts on a byte.
    last = start[1] - count_onward(tail, second, start[0])
    if source[0][DATA_WIDTH] == 8:
        below, at = tail[last : end[1]], 0
        symbols = stack_array(_BUFFER, np.uint8)
        for i in range(len(below)):
            symbols[i] = below[i]
    else:
        symbols, at, entries = stack_array(_BUFFER, np.uint8), last & 1, load_sixteens(table, 8, 0)
        for i in range(0, end[1] - (last & ~1), VECTOR_BYTES):
            prefetch(tail, (last + i >> 1) + _AHEAD // 16)
            store(symbols, i, look_up_nibbles(entries, tail, last + i >> 1))
    entries = view(load_repeated_words(table, 4, 0), BYTES)
    for i in range(0, end[0] - second, VECTOR_BYTES):
        prefetch(tail, (second + i >> 2) + _AHEAD // 4)
        digits = _read_digits(tail, second + i >> 2, _SECOND_PLACES)
        found, at = _expand(digits, entries, symbols, at)
        store(out, i, found)
    return start[0] & 3


@inner_kernel
def _decode_first_tier(
    first: np.ndarray,
    table: np.ndarray,
    below: np.ndarray,
    raw: np.ndarray,
    swapped: int,
    out: np.ndarray,
) -> None:
    entries, at = view(load_repeated_words(table, 0, 0), BYTES), 0
    for line in range(len(out) // 64):
        prefetch(raw, 64 * line + _AHEAD)
        prefetch(first, 16 * line + _AHEAD // 4)
        for part in range(64 // VECTOR_BYTES):
            i = 64 * line + VECTOR_BYTES * part
            symbols, at = _expand(_read_digits(first, i >> 2, _FIRST_PLACES), entries, below, at)
            store_merged(symbols, load(raw, i, BYTES), swapped, out, i)
    for i in range(len(out) // 64 * 64, len(out)):
        field = (i & -GROUP) + _FIRST_FIELDS[u64(i % GROUP)]
        digit = first[u64(field >> 2)] >> 2 * (field & 3) & 3
        symbol = below[u64(at)] if digit == ONWARD else table[u64(digit)]
        out[u64(i)] = merge_one(symbol, raw[u64(i)], swapped)
        at += digit == ONWARD


@inner_kernel
def _decode_padded(source: Source, position: int, out: np.ndarray) -> None:
    """Fills `out` from that digit of the first tier on, which is a multiple of 16."""
    first, raw = section(source, _FIRST, np.uint8), section(source, _RAW, np.uint8)
    symbols, widened = stack_array(_BUFFER, np.uint8), stack_array(_BUFFER, np.uint8)
    start = _seek(source, position)
    while len(out):
        # A piece ends on a block if it can, where the index saves counting.
        count = len(out) if len(out) <= _PIECE + BLOCK else _PIECE - position % BLOCK // 64 * 64
        end = _seek(source, position + count + -count % GROUP)
        below = symbols[_decode_lower_tiers(source, start, end, symbols) :]
        own_raw, swapped = raw[position:], _SWAPPED_FOR_8
        if len(raw) < 4 * len(first):
            widen_raw(raw, position, count, widened)
            own_raw, swapped = widened, _SWAPPED_FOR_7
        table = section(source, _TABLE, np.uint8)
        _decode_first_tier(first[position >> 2 :], table, below, own_raw, swapped, out[:count])
        position, start, out = position + count, end, out[count:]


@inner_kernel
def decode_flat(source: Source, position: int, cols: int, out: np.ndarray) -> None:
    """Fills `out` with whole rows of this width, from that row-major position on.

    If the width is a multiple of 16, `out` may start and end at any multiple of 16 instead.
    """
    padding = -cols % GROUP
    run = cols if padding else len(out)
    for at in range(0, len(out), run):
        skipped = (position + at) // cols * padding if padding else 0
        _decode_padded(source, position + at + skipped, out[at : at + run])
    starts = section(source, _ESCAPE_STARTS, np.int64)
    write_escapes(section(source, _TAIL, np.int64), starts, position, out)


@inner_kernel
def count_weights(source: Source) -> int:
    """With the padding."""
    return 4 * len(section(source, _FIRST, np.uint8))


@inner_kernel
def _decode_rows(
    source: Source, first: int, count: int, out: np.ndarray, scratch: np.ndarray
) -> None:
    decode_flat(source, first * source[0][COLS], source[0][COLS], out)


DECODER = RowDecoder(_decode_rows, _SECTIONS, ("first", "raw"))
decode = DECODER.decode
