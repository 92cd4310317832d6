"""`huffman` in numba.

The four rows of a tile are stepped together, to hide the latency of each look-up, through a wider
table that yields up to six symbols at once.
"""

from collections.abc import Sequence

import numpy as np
import torch

from hf_sparse.formats.huffman.code import limit_of
from hf_sparse.formats.huffman.cpu_encode import encode
from hf_sparse.formats.huffman.layout import PER_TILE
from hf_sparse.formats.huffman.window import window_at
from hf_sparse.kernels.on_cpu.exponents import merge_one, store_merged, write_escapes
from hf_sparse.kernels.on_cpu.intrinsics import (
    load_byte,
    prefetch,
    stack_array,
    store_u64,
    trailing_zeros,
)
from hf_sparse.kernels.on_cpu.segments import segment_start
from hf_sparse.kernels.on_cpu.threads import inner_kernel, serial_kernel
from hf_sparse.kernels.on_cpu.tiles import TILE_COLS, TILE_ROWS, Arrays, TileKernels
from hf_sparse.kernels.on_cpu.vectors import U8X32, load
from hf_sparse.kernels.runs import Runs

__all__ = ["decode", "encode", "multiply"]

u64 = np.uint64  # Unsigned indices spare numba its check for negative ones.

_PEEK_BITS = 11
_LOOKUPS_PER_WINDOW = 63 // _PEEK_BITS
_MOST_SYMBOLS = 6
_STREAM_BYTES = TILE_COLS + 64  # A stream may run one window past its end.
_SYMBOL_BYTES = TILE_ROWS * _STREAM_BYTES


@serial_kernel
def _widen_table(table: np.ndarray, limit: int) -> np.ndarray:
    """What each value of the next _PEEK_BITS bits decodes to.

    An entry is six bytes of symbols, a byte for the bits that they take, and one for their number.
    The table for n bits is built at `tables[2**n:]`, from those for fewer.
    """
    tables = np.zeros(2 << _PEEK_BITS, np.uint64)
    for width in range(1, _PEEK_BITS + 1):
        peek = 0
        while peek < 1 << width:
            entry = table[peek << limit >> width] & 0xFFFF
            left = width - (entry & 0xFF)
            if left < 0:
                peek += 1
                continue
            alone = u64(1 << 56 | (entry & 0xFF) << 48 | entry >> 8)
            for i in range(1 << left):
                rest = tables[u64((1 << left) + i)]
                rest = rest if rest >> u64(56) < _MOST_SYMBOLS else u64(0)
                symbols = rest & u64(0xFFFF_FFFF_FFFF)
                tables[u64((1 << width) + peek + i)] = (
                    alone + (rest ^ symbols) + (symbols << u64(8))
                )
            peek += 1 << left
    return tables[1 << _PEEK_BITS :]


@inner_kernel
def _step(wide: np.ndarray, symbols: np.ndarray, window: u64, at: u64) -> tuple[u64, u64]:
    peek = window >> u64(64 - _PEEK_BITS)
    # Loading each field by itself beats shifting it out: the shift units are the bottleneck.
    bits, count = load_byte(wide, peek, 6), load_byte(wide, peek, 7)
    store_u64(symbols, at, wide[peek])
    return window << (bits & u64(63)), at + count


@inner_kernel
def _decode_streams(
    codes: np.ndarray, wide: np.ndarray, positions: np.ndarray, width: int, symbols: np.ndarray
) -> None:
    """Stream i writes `width` symbols, or a few more, from `i * _STREAM_BYTES` on."""
    a0, a1, a2, a3 = u64(0), u64(_STREAM_BYTES), u64(2 * _STREAM_BYTES), u64(3 * _STREAM_BYTES)
    e0, e1, e2, e3 = a0 + u64(width), a1 + u64(width), a2 + u64(width), a3 + u64(width)
    # A stream that has finished runs on harmlessly, which is cheaper than a branch for each.
    last = u64(64 * (len(codes) - 2))
    while (a0 < e0) | (a1 < e1) | (a2 < e2) | (a3 < e3):
        a0, a1, a2, a3 = min(a0, e0), min(a1, e1), min(a2, e2), min(a3, e3)
        w0, w1 = window_at(codes, positions[0]), window_at(codes, positions[1])
        w2, w3 = window_at(codes, positions[2]), window_at(codes, positions[3])
        for _ in range(_LOOKUPS_PER_WINDOW):
            w0, a0 = _step(wide, symbols, w0, a0)
            w1, a1 = _step(wide, symbols, w1, a1)
            w2, a2 = _step(wide, symbols, w2, a2)
            w3, a3 = _step(wide, symbols, w3, a3)
        positions[0] = min(positions[0] + trailing_zeros(w0), last)
        positions[1] = min(positions[1] + trailing_zeros(w1), last)
        positions[2] = min(positions[2] + trailing_zeros(w2), last)
        positions[3] = min(positions[3] + trailing_zeros(w3), last)


@inner_kernel
def _decode_tile(
    payloads: Arrays,
    cols: int,
    row: int,
    col: int,
    height: int,
    width: int,
    out: np.ndarray,
    stride: int,
) -> None:
    codes, wide, offsets, bases, raw, escapes, escape_starts = payloads
    symbols, positions = stack_array(_SYMBOL_BYTES, np.uint8), stack_array(TILE_ROWS, np.uint64)
    for i in range(TILE_ROWS):
        positions[i] = segment_start(offsets, bases, row + min(i, height - 1), col, PER_TILE)
    _decode_streams(codes, wide, positions, width, symbols)
    for line in range(width // 40):  # About the codes of the next four rows.
        prefetch(codes, np.int64(positions[TILE_ROWS - 1]) // 64 + 8 * line)
    for i in range(height):
        own, raw_bytes, weights = (
            symbols[i * _STREAM_BYTES :],
            raw[row + i, col:],
            out[i * stride :],
        )
        for at in range(0, width - 31, 32):
            prefetch(raw_bytes, at + TILE_ROWS * raw.shape[1])
            store_merged(load(own, at, U8X32), load(raw_bytes, at, U8X32), weights, at)
        for at in range(width // 32 * 32, width):
            weights[at] = merge_one(own[at], raw_bytes[at])
        write_escapes(escapes, escape_starts, (row + i) * cols + col, width, weights)


_KERNELS = TileKernels(_decode_tile)


def _arrays(payloads: Sequence[torch.Tensor]) -> Arrays:
    codes, table, offsets, bases, raw, escapes, starts = (part.numpy() for part in payloads)
    wide = _widen_table(table, limit_of(table))
    return codes, wide, offsets, bases, raw.view(np.uint8), escapes, starts


def decode(payloads: Sequence[torch.Tensor], out: torch.Tensor, runs: Runs | None = None) -> None:
    _KERNELS.decode(_arrays(payloads), out, runs)


def multiply(
    payloads: Sequence[torch.Tensor], x: torch.Tensor, bias: torch.Tensor | None, rows: int
) -> torch.Tensor:
    return _KERNELS.multiply(_arrays(payloads), x, bias, rows)
