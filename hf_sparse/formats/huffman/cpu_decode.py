"""The numba decoder for `huffman`.

Within a tile the codes run on without a gap, so a CPU need not stop at each segment. It cuts the
tile into four streams and steps them together, to hide the latency of each look-up, through a
wider table that yields up to six symbols at once.
"""

import numba
import numpy as np
import torch

from hf_sparse.bits.intrinsics import load_byte, load_u64, stack_array, store_u64, trailing_zeros
from hf_sparse.bits.segments import SEGMENT, segments_per_tile
from hf_sparse.bits.threads import parallel_kernel, serial_kernel
from hf_sparse.formats.huffman.code import HEAD_BITS, LONG_LIMIT, SHORT_LIMIT, limit_of

u64 = np.uint64  # Unsigned indices spare numba its check for negative ones.

_PEEK_BITS = LONG_LIMIT
_LOOKUPS_PER_WINDOW = 63 // _PEEK_BITS
_MOST_SYMBOLS = 6
_STREAMS = 4
_BOUNDS = _STREAMS + 1
# A stream may run one window past its end.
_STREAM_BYTES = segments_per_tile(SHORT_LIMIT) // _STREAMS * SEGMENT + 64
_SYMBOL_BYTES = _STREAMS * _STREAM_BYTES
_TILES_PER_TASK = 4


@serial_kernel
def _widen_table(table: np.ndarray, limit: int, tables: np.ndarray) -> None:
    """Fills `tables[2**n : 2**(n + 1)]`, for each n, with what the next n bits decode to.

    An entry is six bytes of symbols, a byte for the bits that they take, and one for their number.
    """
    tables[1] = 0
    for width in range(1, _PEEK_BITS + 1):
        peek = 0
        while peek < 1 << width:
            window = peek << limit >> width
            entry = table[max(window >> limit - HEAD_BITS, window - int(table[-1]))]
            left = width - (entry & 0xFF)
            if left < 0:
                tables[(1 << width) + peek] = 0
                peek += 1
                continue
            alone = u64(1 << 56 | (entry & 0xFF) << 48 | entry >> 8)
            rests, filled = tables[1 << left : 2 << left], tables[(1 << width) + peek :]
            for i in range(len(rests)):
                rest = rests[i] if rests[i] >> u64(56) < _MOST_SYMBOLS else u64(0)
                symbols = rest & u64(0xFFFF_FFFF_FFFF)
                filled[i] = alone + (rest ^ symbols) + (symbols << u64(8))
            peek += len(rests)


@serial_kernel
def _window(codes: np.ndarray, position: u64) -> u64:
    """The next 63 bits and a one, whose place then tells how many have been shifted out."""
    at, skipped = position >> u64(5), position & u64(31)
    pair = load_u64(codes, at)
    third = u64(codes[at + u64(2)]) << skipped >> u64(32)
    return (pair << u64(32) | pair >> u64(32)) << skipped | third | u64(1)


@serial_kernel
def _step(wide: np.ndarray, symbols: np.ndarray, window: u64, at: u64) -> tuple[u64, u64]:
    peek = window >> u64(64 - _PEEK_BITS)
    # Loading each field by itself beats shifting it out: the shift units are the bottleneck.
    bits, count = load_byte(wide, peek, 6), load_byte(wide, peek, 7)
    store_u64(symbols, at, wide[peek])
    return window << (bits & u64(63)), at + count


@serial_kernel
def _decode_streams(
    codes: np.ndarray,
    wide: np.ndarray,
    positions: np.ndarray,
    ends: np.ndarray,
    symbols: np.ndarray,
) -> None:
    """Stream i fills `symbols` from `i * _STREAM_BYTES` to `ends[i]`, or a little further."""
    a0, a1, a2, a3 = u64(0), u64(_STREAM_BYTES), u64(2 * _STREAM_BYTES), u64(3 * _STREAM_BYTES)
    while a0 < ends[0] and a1 < ends[1] and a2 < ends[2] and a3 < ends[3]:
        w0, w1 = _window(codes, positions[0]), _window(codes, positions[1])
        w2, w3 = _window(codes, positions[2]), _window(codes, positions[3])
        for _ in range(_LOOKUPS_PER_WINDOW):
            w0, a0 = _step(wide, symbols, w0, a0)
            w1, a1 = _step(wide, symbols, w1, a1)
            w2, a2 = _step(wide, symbols, w2, a2)
            w3, a3 = _step(wide, symbols, w3, a3)
        positions[0] += trailing_zeros(w0)
        positions[1] += trailing_zeros(w1)
        positions[2] += trailing_zeros(w2)
        positions[3] += trailing_zeros(w3)
    for stream, at in enumerate((a0, a1, a2, a3)):
        position = positions[stream]
        while at < ends[stream]:
            window = _window(codes, position)
            for _ in range(_LOOKUPS_PER_WINDOW):
                window, at = _step(wide, symbols, window, at)
            position += trailing_zeros(window)


@serial_kernel
def _merge(symbols: np.ndarray, raw: np.ndarray, first: int, count: int, out: np.ndarray) -> None:
    """Writes `count` weights from number `first` on, a run of one row at a time."""
    row, col = divmod(first, out.shape[1])
    done = 0
    while done < count:
        weights = out[row, col : col + count - done]
        run_symbols, run_raw = symbols[done:], raw[row, col:]
        for i in range(len(weights)):
            difference = (run_symbols[i] ^ run_raw[i]) & 0x80
            weights[i] = (run_symbols[i] ^ difference) << 8 | run_raw[i] ^ difference
        row, col, done = row + 1, 0, done + len(weights)


@serial_kernel
def _decode_tiles(
    raw: np.ndarray,
    codes: np.ndarray,
    wide: np.ndarray,
    offsets: np.ndarray,
    bases: np.ndarray,
    per_tile: int,
    first_tile: int,
    out: np.ndarray,
) -> None:
    cols = out.shape[1]
    per_row, per_stream = (cols + SEGMENT - 1) // SEGMENT, per_tile // _STREAMS
    symbols = stack_array(_SYMBOL_BYTES, np.uint8)
    positions = stack_array(_STREAMS, np.uint64)
    ends = stack_array(_STREAMS, np.uint64)
    firsts = stack_array(_BOUNDS, np.int64)
    for tile in range(first_tile, min(first_tile + _TILES_PER_TASK, len(bases))):
        for i in range(_BOUNDS):
            segment = min(tile * per_tile + i * per_stream, len(offsets))
            firsts[i] = segment // per_row * cols + segment % per_row * SEGMENT
            if i < _STREAMS:
                positions[i] = bases[tile] + offsets[min(segment, len(offsets) - 1)]
        for i in range(_STREAMS):
            ends[i] = i * _STREAM_BYTES + firsts[i + 1] - firsts[i]
        _decode_streams(codes, wide, positions, ends, symbols)
        for i in range(_STREAMS):
            _merge(symbols[i * _STREAM_BYTES :], raw, firsts[i], firsts[i + 1] - firsts[i], out)


@parallel_kernel
def _decode(
    raw: np.ndarray,
    codes: np.ndarray,
    table: np.ndarray,
    limit: int,
    offsets: np.ndarray,
    bases: np.ndarray,
    per_tile: int,
    out: np.ndarray,
) -> None:
    tables = np.empty(2 << _PEEK_BITS, np.uint64)
    _widen_table(table, limit, tables)
    wide = tables[1 << _PEEK_BITS :]
    for task in numba.prange((len(bases) + _TILES_PER_TASK - 1) // _TILES_PER_TASK):
        first_tile = np.int64(task) * _TILES_PER_TASK
        _decode_tiles(raw, codes, wide, offsets, bases, per_tile, first_tile, out)


def decode(
    raw: torch.Tensor,
    codes: torch.Tensor,
    table: torch.Tensor,
    offsets: torch.Tensor,
    bases: torch.Tensor,
    out: torch.Tensor,
) -> None:
    limit = limit_of(table)
    _decode(
        raw.numpy().view(np.uint8),
        codes.numpy().view(np.uint32),
        table.numpy().view(np.uint16),
        limit,
        offsets.numpy().view(np.uint16).ravel(),
        bases.numpy(),
        segments_per_tile(limit),
        out.view(torch.uint16).numpy(),
    )
