"""Raw bytes and escapes in numba. kernels/exponents.py describes them."""

from typing import Any

import numba
import numpy as np
import torch

from hf_sparse.bits.views import ceil_div
from hf_sparse.kernels.exponents import CHUNK, END, SYMBOL_OF_EXPONENT, raw_shape
from hf_sparse.kernels.on_cpu.intrinsics import stack_array
from hf_sparse.kernels.on_cpu.threads import inner_kernel, parallel_kernel
from hf_sparse.kernels.on_cpu.vectors import interleave, store

u64 = np.uint64  # Unsigned indices spare numba its check for negative ones.

_HISTOGRAMS = 8
_HISTOGRAM_STRIDE = 256 + 16  # Counters 4096 bytes apart would be taken for the same one.
_COUNTERS = _HISTOGRAMS * _HISTOGRAM_STRIDE
_SCREENED = 64


@inner_kernel
def _count_chunk(weights: np.ndarray, counts: np.ndarray) -> None:
    exponents = stack_array(CHUNK, np.uint8)[: len(weights)]
    for i in range(len(weights)):
        exponents[i] = weights[i] >> 7
    # Several histograms, because a run of equal exponents would wait on one counter.
    partial = stack_array(_COUNTERS, np.uint32)
    for i in range(_COUNTERS):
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
        counts[SYMBOL_OF_EXPONENT[exponent]] = total


@parallel_kernel
def _count(weights: np.ndarray, counts: np.ndarray) -> None:
    for chunk in numba.prange(len(counts)):
        first = np.int64(chunk) * CHUNK
        _count_chunk(weights[first : first + CHUNK], counts[chunk])


def count_symbols(matrix: torch.Tensor) -> np.ndarray:
    """A histogram of the symbols for each chunk."""
    counts = np.empty((ceil_div(matrix.numel(), CHUNK), 256), np.int64)
    _count(matrix.view(torch.uint16).numpy().ravel(), counts)
    return counts


@inner_kernel
def _store_raw(weights: np.ndarray, first: int, cols: int, raw: np.ndarray) -> None:
    row, col = divmod(first, cols)
    while len(weights):
        run, raw_bytes = weights[: cols - col], raw[row, col:]
        for i in range(len(run)):
            raw_bytes[i] = run[i] >> 8 & 0x80 | run[i] & 0x7F
        weights, row, col = weights[len(run) :], row + 1, 0


@inner_kernel
def _list_escapes(
    weights: np.ndarray, first: int, coded: np.ndarray, safe: tuple[int, int], escapes: np.ndarray
) -> None:
    """`safe` is a first exponent and a count, all coded: a vector compare skips most weights."""
    found = 0
    for start in range(0, len(weights), _SCREENED):
        if found == len(escapes):
            return
        run, furthest = weights[start : start + _SCREENED], np.uint16(0)
        for i in range(len(run)):
            furthest = max(furthest, np.uint16((run[i] & 0x7FFF) - (safe[0] << 7)))
        if furthest >= safe[1] << 7:
            for i in range(len(run)):
                if not coded[u64(run[i] >> 7 & 0xFF)]:
                    escapes[found] = first + start + i << 16 | run[i]
                    found += 1


@inner_kernel
def _coded_run(coded: np.ndarray) -> tuple[int, int]:
    longest, length = (0, 0), 0
    for exponent in range(256):
        length = length + 1 if coded[exponent] else 0
        if length > longest[1]:
            longest = exponent + 1 - length, length
    return longest


@parallel_kernel
def _take_apart(
    weights: np.ndarray,
    cols: int,
    coded: np.ndarray,
    raw: np.ndarray,
    escapes: np.ndarray,
    starts: np.ndarray,
) -> None:
    safe = _coded_run(coded)
    for chunk in numba.prange(len(starts) - 1):
        first = np.int64(chunk) * CHUNK
        own, own_escapes = (
            weights[first : first + CHUNK],
            escapes[starts[chunk] : starts[chunk + 1]],
        )
        _store_raw(own, first, cols, raw)
        _list_escapes(own, first, coded, safe, own_escapes)
        for escape in own_escapes:
            raw[(escape >> 16) // cols, (escape >> 16) % cols] = 0


def take_apart(
    matrix: torch.Tensor, counts: np.ndarray, coded: np.ndarray
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`raw`, `escapes` and `escape_starts`, given which symbols have a code."""
    starts = np.concatenate([[0], counts @ ~coded]).cumsum()
    escapes = np.full(starts[-1] + 1, END)
    raw = torch.empty(raw_shape(*matrix.shape), dtype=torch.int32, device="cpu")
    raw_bytes = raw.numpy().view(np.uint8)
    raw_bytes[:, matrix.shape[1] :] = 0
    weights = matrix.view(torch.uint16).numpy().ravel()
    _take_apart(weights, matrix.shape[1], coded[SYMBOL_OF_EXPONENT], raw_bytes, escapes, starts)
    return raw, torch.from_numpy(escapes), torch.from_numpy(starts)


@inner_kernel
def merge_one(symbol: int, raw: int) -> int:
    difference = (symbol ^ raw) & 0x80
    return (symbol ^ difference) << 8 | raw ^ difference


@inner_kernel
def store_merged(symbols: Any, raw: Any, out: np.ndarray, at: int) -> None:
    """Writes the 32 weights that these vectors make."""
    difference = (symbols ^ raw) & 0x80
    store(out, at, interleave(raw ^ difference, symbols ^ difference))


@inner_kernel
def write_escapes(
    escapes: np.ndarray, starts: np.ndarray, first: int, width: int, out: np.ndarray
) -> None:
    """Corrects `out`, which holds `width` weights from position `first` on."""
    at, end = starts[first // CHUNK], starts[first // CHUNK + 1]
    while end - at > 8:
        middle = (at + end) // 2
        at, end = (middle, end) if escapes[middle] >> 16 < first else (at, middle)
    while escapes[at] >> 16 < first + width:
        if escapes[at] >> 16 >= first:
            out[(escapes[at] >> 16) - first] = escapes[at]
        at += 1
