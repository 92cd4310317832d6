"""Makes weights from symbols, raw bits and escapes in numba, as kernels/exponents.py says."""

from typing import Any

import numpy as np

from hf_sparse.kernels.exponents import CHUNK
from hf_sparse.kernels.on_cpu.processor import VECTOR_BYTES
from hf_sparse.kernels.on_cpu.shuffles import shuffle_bytes
from hf_sparse.kernels.on_cpu.threads import inner_kernel
from hf_sparse.kernels.on_cpu.vectors import (
    BYTES,
    HALVES,
    WORDS,
    Vector,
    interleave,
    load,
    load_sixteens,
    resize,
    store,
    view,
)

u64 = np.uint64  # Unsigned indices spare numba its check for negative ones.

_PACKED_NIBBLES = Vector(8, VECTOR_BYTES // 2)

# Four fields of seven bits lie in the four bytes from 0, 3, 7 or 10 on, after 0 or 4 other bits.
_SEVENS = np.tile(np.add.outer([0, 3, 7, 10], range(4)).astype(np.uint8).ravel(), 4)
_SEVENS_SHIFTS = np.tile(np.array([0, 4], np.uint32), 8)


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
