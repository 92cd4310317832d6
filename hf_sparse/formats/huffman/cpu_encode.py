"""The numba encoder for `huffman`.

A first pass counts each chunk's symbols. That gives the code, and also the bit at which every
chunk starts, so the second pass packs chunks on any thread straight into their final place.
"""

import numba
import numpy as np
import torch

from hf_sparse.formats.huffman.code import LONGEST_LIMIT, build_code
from hf_sparse.formats.huffman.layout import PER_TILE, code_words
from hf_sparse.kernels.exponents import CHUNK, SYMBOL_OF_EXPONENT
from hf_sparse.kernels.on_cpu.exponents import count_symbols, take_apart
from hf_sparse.kernels.on_cpu.intrinsics import load_u16, stack_array
from hf_sparse.kernels.on_cpu.threads import inner_kernel, parallel_kernel
from hf_sparse.kernels.segments import SEGMENT, build_index, segments_per_row

u64 = np.uint64  # Unsigned indices spare numba its check for negative ones.

_CHUNK_HALF_WORDS = CHUNK * LONGEST_LIMIT // 32 + 4


@inner_kernel
def _append(
    halves: np.ndarray, pending: u64, position: u64, value: u64, length: u64
) -> tuple[u64, u64]:
    """Adds 1 to 32 bits at `position`. The latest bits are the lowest of `pending`."""
    pending = pending << (length & u64(63)) | value
    # Writing the half word every time, whole or not, avoids a branch that cannot be predicted.
    unused = -((position & u64(31)) + length) & u64(63)
    halves[position >> u64(5)] = pending << unused >> u64(32)
    return pending, position + length


@inner_kernel
def _pack_chunk(
    weights: np.ndarray,
    first: int,
    cols: int,
    tables: tuple[np.ndarray, np.ndarray],
    start: int,
    codes: np.ndarray,
    starts: np.ndarray,
) -> u64:
    """Writes the words that the chunk completes, and returns the one that it leaves unfinished."""
    singles, pairs = tables
    halves, exponents = stack_array(_CHUNK_HALF_WORDS, np.uint32), stack_array(SEGMENT, np.uint8)
    halves[0] = 0
    pending, position = u64(0), u64(start & 63)
    row, col = divmod(first, cols)
    while len(weights):
        if col % SEGMENT == 0:
            starts[row, col // SEGMENT] = (start & ~63) + np.int64(position)
        count = min(len(weights), SEGMENT - col % SEGMENT, cols - col)
        for i in range(count):
            exponents[i] = weights[i] >> 7
        for quad in range(count // 4):
            left, right = (
                pairs[load_u16(exponents, 4 * quad)],
                pairs[load_u16(exponents, 4 * quad + 2)],
            )
            value = u64(left) >> u64(8) << (u64(right) & u64(63)) | u64(right) >> u64(8)
            length = u64(left) + u64(right) & u64(0xFF)
            pending, position = _append(halves, pending, position, value, length)
        for exponent in exponents[count // 4 * 4 : count]:
            value, length = u64(singles[exponent] >> 8), u64(singles[exponent] & 0xFF)
            pending, position = _append(halves, pending, position, value, length)
        weights = weights[count:]
        row, col = (row + 1, 0) if col + count == cols else (row, col + count)
    halves[position >> u64(5)] = pending << u64(32) - (position & u64(31))
    halves[(position >> u64(5)) + u64(1)] = 0
    whole, words = np.int64(position) >> 6, codes[start >> 6 :]
    for i in range(whole):
        words[i] = u64(halves[u64(2 * i)]) << u64(32) | u64(halves[u64(2 * i + 1)])
    return u64(halves[2 * whole]) << u64(32) | u64(halves[2 * whole + 1])


@inner_kernel
def _fill_pairs(singles: np.ndarray, present: np.ndarray, pairs: np.ndarray) -> None:
    """Entries for two exponents at once. Only those that can occur are filled, or ever read."""
    for second in present:
        for first in present:
            shifted = singles[first] >> 8 << 8 + (singles[second] & 0xFF)
            pairs[second << 8 | first] = shifted + singles[second] + (singles[first] & 0xFF)


@parallel_kernel
def _pack(
    weights: np.ndarray,
    cols: int,
    singles: np.ndarray,
    present: np.ndarray,
    bounds: np.ndarray,
    codes: np.ndarray,
    starts: np.ndarray,
) -> None:
    """`singles` has each exponent's code << 8 | its length."""
    pairs = np.empty(1 << 16, np.uint32)
    _fill_pairs(singles, present, pairs)
    unfinished = np.empty(len(bounds) - 1, np.uint64)
    for chunk in numba.prange(len(unfinished)):
        first = np.int64(chunk) * CHUNK
        own, tables = weights[first : first + CHUNK], (singles, pairs)
        unfinished[chunk] = _pack_chunk(own, first, cols, tables, bounds[chunk], codes, starts)
    for chunk in range(len(unfinished)):  # The next chunk's thread wrote the rest of that word.
        codes[bounds[chunk + 1] >> 6] |= unfinished[chunk]


def encode(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    rows, cols = matrix.shape
    counts = count_symbols(matrix)
    histogram = counts.sum(0)
    code = build_code(histogram)
    bounds = np.concatenate([[0], counts @ code.lengths]).cumsum()
    codes = matrix.new_empty(code_words(int(bounds[-1])), dtype=torch.int64)
    words = codes.numpy().view(np.uint64)
    words[bounds[-1] >> 6 :] = 0
    starts = np.empty((rows, segments_per_row(cols)), np.int64)
    singles = (code.values << 8 | code.lengths)[SYMBOL_OF_EXPONENT]
    present = np.flatnonzero(histogram[SYMBOL_OF_EXPONENT])
    _pack(matrix.view(torch.uint16).numpy().ravel(), cols, singles, present, bounds, words, starts)
    index = build_index(torch.from_numpy(starts), PER_TILE)
    return codes, torch.from_numpy(code.table), *index, *take_apart(matrix, counts, code.coded)
