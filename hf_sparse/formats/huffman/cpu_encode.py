"""The numba encoder for `huffman`.

A first pass counts each tile's symbols. That gives the code, and also where every tile starts, so
the second pass packs tiles on any thread straight into their final place.
"""

import numba
import numpy as np
import torch

from hf_sparse.bits.intrinsics import stack_array
from hf_sparse.bits.segments import SEGMENT, segments_per_row, segments_per_tile
from hf_sparse.bits.threads import parallel_kernel, serial_kernel
from hf_sparse.bits.views import ceil_div
from hf_sparse.formats.huffman.code import LONG_LIMIT, SHORT_LIMIT, build_code
from hf_sparse.formats.huffman.layout import WORD_BITS, padding_words

u64 = np.uint64  # Unsigned indices spare numba its check for negative ones.

# The limit is unknown until the counting is done, so count in the smaller of the two tiles.
_COUNTED_SEGMENTS = segments_per_tile(LONG_LIMIT)
_COUNTED_WEIGHTS = _COUNTED_SEGMENTS * SEGMENT
_HISTOGRAMS = 8
_HISTOGRAM_STRIDE = 256 + 16  # Counters 4096 bytes apart would be taken for the same one.
_PARTIAL_COUNTERS = _HISTOGRAMS * _HISTOGRAM_STRIDE
_EXPONENTS = np.arange(256)
_SYMBOL_OF_EXPONENT = (_EXPONENTS & 1) << 7 | _EXPONENTS >> 1


@serial_kernel
def _first_weight(segment: int, cols: int) -> int:
    per_row = (cols + SEGMENT - 1) // SEGMENT
    return segment // per_row * cols + segment % per_row * SEGMENT


@serial_kernel
def _count_exponents(weights: np.ndarray, counts: np.ndarray) -> None:
    exponents = stack_array(_COUNTED_WEIGHTS, np.uint8)[: len(weights)]
    for i in range(len(weights)):
        exponents[i] = weights[i] >> 7
    # Several histograms, because a run of equal exponents would wait on one counter.
    partial = stack_array(_PARTIAL_COUNTERS, np.uint32)
    for i in range(_PARTIAL_COUNTERS):
        partial[i] = 0
    for at in range(len(weights) // _HISTOGRAMS):
        for i in range(_HISTOGRAMS):
            partial[u64(i * _HISTOGRAM_STRIDE + exponents[u64(_HISTOGRAMS * at + i)])] += 1
    for exponent in exponents[len(weights) // _HISTOGRAMS * _HISTOGRAMS :]:
        partial[exponent] += 1
    for exponent in range(256):
        total = 0
        for i in range(_HISTOGRAMS):
            total += partial[u64(i * _HISTOGRAM_STRIDE + exponent)]
        counts[exponent] = total


@parallel_kernel
def _count_tiles(weights: np.ndarray, cols: int, counts: np.ndarray) -> None:
    for tile in numba.prange(len(counts)):
        first = np.int64(tile) * _COUNTED_SEGMENTS
        end = _first_weight(first + _COUNTED_SEGMENTS, cols)
        _count_exponents(weights[_first_weight(first, cols) : end], counts[tile])


@serial_kernel
def _place_tiles(counts: np.ndarray, lengths: np.ndarray, per_tile: int, bases: np.ndarray) -> int:
    """Fills `bases`, and returns the number of words that the codes take."""
    counted_per_tile = per_tile // _COUNTED_SEGMENTS
    words = 0
    for tile in range(len(bases)):
        bases[tile] = words * WORD_BITS
        bits = 0
        for tile_counts in counts[tile * counted_per_tile : (tile + 1) * counted_per_tile]:
            for i in range(256):
                bits += tile_counts[i] * lengths[i]
        words += (bits + WORD_BITS - 1) // WORD_BITS
    return words


@serial_kernel
def _append(
    words: np.ndarray, pending: u64, position: u64, value: u64, length: u64
) -> tuple[u64, u64]:
    """Adds 1 to 32 bits at `position`. The latest bits are the lowest of `pending`."""
    pending = pending << (length & u64(63)) | value
    # Writing the word every time, whole or not, avoids a branch that cannot be predicted.
    unused = -((position & u64(31)) + length) & u64(63)
    words[position >> u64(5)] = pending << unused >> u64(32)
    return pending, position + length


@serial_kernel
def _pack_tile(
    matrix: np.ndarray,
    first: int,
    limit: int,
    lengths: np.ndarray,
    values: np.ndarray,
    raw: np.ndarray,
    words: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Packs the segments from number `first` on, one for each of `offsets`, into `words`."""
    per_row = (matrix.shape[1] + SEGMENT - 1) // SEGMENT
    exponents = stack_array(SEGMENT, np.uint8)
    pending, position = u64(0), u64(0)
    for segment in range(len(offsets)):
        offsets[segment] = position
        row, col = (first + segment) // per_row, (first + segment) % per_row * SEGMENT
        weights, raw_bytes = matrix[row, col : col + SEGMENT], raw[row, col : col + SEGMENT]
        for i in range(len(weights)):
            raw_bytes[i] = weights[i] >> 8 & 0x80 | weights[i] & 0x7F
            exponents[i] = weights[i] >> 7
        quads = len(weights) // 4 if limit == SHORT_LIMIT else 0
        for quad in range(quads):
            value, length = u64(0), u64(0)
            for i in range(4):
                exponent = exponents[u64(4 * quad + i)]
                value = value << (u64(lengths[exponent]) & u64(63)) | u64(values[exponent])
                length += u64(lengths[exponent])
            pending, position = _append(words, pending, position, value, length)
        for exponent in exponents[4 * quads : len(weights)]:
            value, length = u64(values[exponent]), u64(lengths[exponent])
            pending, position = _append(words, pending, position, value, length)
    if position & u64(31):
        words[position >> u64(5)] = pending << u64(32) - (position & u64(31))


@parallel_kernel
def _pack_tiles(
    matrix: np.ndarray,
    limit: int,
    lengths: np.ndarray,
    values: np.ndarray,
    per_tile: int,
    raw: np.ndarray,
    codes: np.ndarray,
    offsets: np.ndarray,
    bases: np.ndarray,
) -> None:
    for tile in numba.prange(len(bases)):
        first = np.int64(tile) * per_tile
        words = codes[bases[tile] // WORD_BITS :]
        own_offsets = offsets[first : first + per_tile]
        _pack_tile(matrix, first, limit, lengths, values, raw, words, own_offsets)


def encode(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    rows, cols = matrix.shape
    weights = matrix.view(torch.uint16).numpy()
    segments = rows * segments_per_row(cols)
    counts = np.empty((ceil_div(segments, _COUNTED_SEGMENTS), 256), np.uint16)
    _count_tiles(weights.ravel(), cols, counts)
    histogram = np.empty(256, np.int64)
    histogram[_SYMBOL_OF_EXPONENT] = counts.sum(0, dtype=np.int64)
    code = build_code(histogram)
    lengths = code.lengths[_SYMBOL_OF_EXPONENT].astype(np.uint8)
    values = code.values[_SYMBOL_OF_EXPONENT].astype(np.uint64)

    per_tile = segments_per_tile(code.limit)
    bases = matrix.new_empty(ceil_div(segments, per_tile), dtype=torch.int64)
    words = _place_tiles(counts, lengths, per_tile, bases.numpy())
    codes = matrix.new_empty(words + padding_words(code.limit), dtype=torch.int32)
    offsets = matrix.new_empty((rows, segments_per_row(cols)), dtype=torch.int16)
    raw = matrix.new_empty((rows, ceil_div(cols, 4)), dtype=torch.int32)
    code_words, raw_words = codes.numpy(), raw.numpy()
    code_words[words:] = 0
    raw_words[:, -1] = 0
    _pack_tiles(
        weights,
        code.limit,
        lengths,
        values,
        per_tile,
        raw_words.view(np.uint8),
        code_words.view(np.uint32),
        offsets.numpy().view(np.uint16).ravel(),
        bases.numpy(),
    )
    return raw, codes, torch.from_numpy(code.table), offsets, bases
