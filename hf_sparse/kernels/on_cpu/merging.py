"""Makes weights from symbols, raw bits and escapes in numba, as kernels/exponents.py says.

kernels/planes.py has the planes of float16 and float8.
"""

from typing import Any

import numpy as np

from hf_sparse.kernels.exponents import CHUNK, GROUP
from hf_sparse.kernels.on_cpu.processor import VECTOR_BYTES
from hf_sparse.kernels.on_cpu.shuffles import shuffle_bytes
from hf_sparse.kernels.on_cpu.threads import inner_kernel
from hf_sparse.kernels.on_cpu.vectors import (
    BYTES,
    HALVES,
    WORDS,
    Vector,
    equal,
    interleave,
    load,
    load_repeated_halves,
    load_repeated_neighbours,
    load_sixteens,
    resize,
    store,
    view,
)
from hf_sparse.kernels.planes import FIELD_PLACES

u64 = np.uint64  # Unsigned indices spare numba its check for negative ones.

_PACKED_NIBBLES = Vector(8, VECTOR_BYTES // 2)

# Four fields of seven bits lie in the four bytes from 0, 3, 7 or 10 on, after 0 or 4 other bits.
_SEVENS = np.tile(np.add.outer([0, 3, 7, 10], range(4)).astype(np.uint8).ravel(), 4)
_SEVENS_SHIFTS = np.tile(np.array([0, 4], np.uint32), 8)

_PAIR_SHIFTS = np.tile(np.array([0, 2, 4, 6], np.uint32), 4)
_PAIR_PLACES, _SIGN_PLACES = (np.array(FIELD_PLACES[name]) for name in ("pairs", "signs"))
_SIGN_MASKS = np.tile((1 << _SIGN_PLACES % 8).astype(np.uint8), 4)  # Each within its own byte.
_SPREAD_NIBBLES = (np.arange(16) * 0x11 & 0x87).astype(np.uint8)


@inner_kernel
def merge_one(symbol: int, raw: int, swapped: int) -> int:
    difference = (symbol ^ raw) & swapped
    return (symbol ^ difference) << 8 | raw ^ difference


@inner_kernel
def store_merged(symbols: Any, raw: Any, swapped: int, out: np.ndarray, at: int) -> None:
    """Writes the weights that these vectors make."""
    difference = (symbols ^ raw) & swapped
    store(out, at, interleave(raw ^ difference, symbols ^ difference))


@inner_kernel
def look_up_nibbles(table: Any, packed: np.ndarray, at: int) -> Any:
    """A vector of the table's entries for the nibbles from byte `at` on."""
    pairs = resize(load(packed, at, _PACKED_NIBBLES), HALVES)
    return shuffle_bytes(table, view((pairs | pairs << 4) & 0x0F0F, BYTES))


@inner_kernel
def load_float8_bits(raw: np.ndarray, position: int) -> Any:
    """Returns a vector of weights whose symbols are still zeros."""
    return look_up_nibbles(load_sixteens(_SPREAD_NIBBLES, 0, 0), raw, position >> 1)


@inner_kernel
def float8_bits(raw: np.ndarray, position: int) -> int:
    return _SPREAD_NIBBLES[raw[u64(position >> 1)] >> 4 * (position & 1) & 0x0F]


@inner_kernel
def load_float16_bits(pairs: np.ndarray, signs: np.ndarray, position: int) -> Any:
    """Returns a vector of the weights' high bytes, whose symbols are still zeros."""
    shifted = load_repeated_neighbours(pairs, position >> 2, 4) >> load(_PAIR_SHIFTS, 0, WORDS)
    masks = load(_SIGN_MASKS, 0, BYTES)
    is_negative = equal(view(load_repeated_halves(signs, position >> 3, 2), BYTES) & masks, masks)
    return view(shifted, BYTES) & 3 | is_negative & 0x80


@inner_kernel
def float16_bits(pairs: np.ndarray, signs: np.ndarray, position: int) -> int:
    group, weight = position & -GROUP, u64(position % GROUP)
    pair, sign = 2 * group + _PAIR_PLACES[weight], group + _SIGN_PLACES[weight]
    return pairs[u64(pair >> 3)] >> (pair & 7) & 3 | signs[u64(sign >> 3)] >> (sign & 7) << 7 & 0x80


@inner_kernel
def widen_raw(raw: np.ndarray, position: int, count: int, out: np.ndarray) -> None:
    """Turns 7 raw bits into a byte with the sign on top. `position` is a multiple of 8."""
    packed, done = raw[position // 8 * 7 :], 0
    while done < count and done // 8 * 7 + VECTOR_BYTES <= len(packed):
        fours = shuffle_bytes(load_sixteens(packed, done // 8 * 7, 14), load(_SEVENS, 0, BYTES))
        fours = view(fours, WORDS) >> load(_SEVENS_SHIFTS, 0, WORDS)
        twos = fours & 0x3FFF | fours << 2 & 0x3FFF0000
        ones = twos + (twos & 0x3F803F80)  # Adding a field to itself moves it up by one bit.
        store(out, done, ones + (ones & 0x40404040))
        done += VECTOR_BYTES
    for i in range(done, count):
        low, high = packed[u64(7 * i >> 3)], packed[u64(7 * i + 6 >> 3)]
        field = (low | high << 8) >> (7 * i & 7) & 0x7F
        out[u64(i)] = field + (field & 0x40)


@inner_kernel
def write_escapes(tail: np.ndarray, starts: np.ndarray, first: int, out: np.ndarray) -> None:
    """Corrects `out`, which holds the weights from position `first` on."""
    at, end = starts[first // CHUNK], starts[first // CHUNK + 1]
    while end - at > 8:
        middle = (at + end) // 2
        at, end = (middle, end) if tail[middle] >> 16 < first else (at, middle)
    while tail[at] >> 16 < first + len(out):
        if tail[at] >> 16 >= first:
            out[(tail[at] >> 16) - first] = tail[at]
        at += 1
