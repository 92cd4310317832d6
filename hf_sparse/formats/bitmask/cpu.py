"""`bitmask` in numba. No loop branches on the mask, and 16-bit values expand by byte shuffles."""

from collections.abc import Sequence

import numba
import numpy as np
import torch

from hf_sparse.bits.views import as_bits
from hf_sparse.formats.bitmask.layout import PER_TILE
from hf_sparse.formats.bitmask.mask import encode_mask
from hf_sparse.kernels.on_cpu.intrinsics import count_ones, prefetch
from hf_sparse.kernels.on_cpu.segments import segment_start
from hf_sparse.kernels.on_cpu.threads import inner_kernel, parallel_kernel
from hf_sparse.kernels.on_cpu.tiles import TILE_ROWS, Arrays, TileKernels
from hf_sparse.kernels.on_cpu.vectors import U8X16, concatenate, load, shuffle_bytes, store
from hf_sparse.kernels.runs import Runs

u64 = np.uint64  # Unsigned indices spare numba its check for negative ones.

# For each byte of the mask, the shuffle that spreads eight 16-bit values to their places.
_FLAGS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_SPREADS = np.where(_FLAGS, 0x0100 + 0x0202 * (_FLAGS.cumsum(1) - _FLAGS), 0x8080).astype(np.uint16)


@inner_kernel
def _gather_row(weights: np.ndarray, mask: np.ndarray, values: np.ndarray) -> None:
    # Each weight is written and then kept or overwritten, so stop at the last one that is kept:
    # the place after it belongs to another row, and perhaps another thread.
    end = len(weights)
    while end and not mask[end - 1 >> 3] >> (end - 1 & 7) & 1:
        end -= 1
    at = u64(0)
    for col in range(end):
        values[at] = weights[col]
        at += u64(mask[u64(col >> 3)] >> (col & 7) & 1)


@parallel_kernel
def _gather(
    values: np.ndarray, mask: np.ndarray, offsets: np.ndarray, bases: np.ndarray, matrix: np.ndarray
) -> None:
    for row in numba.prange(len(matrix)):
        start = segment_start(offsets, bases, np.int64(row), 0, PER_TILE)
        _gather_row(matrix[row], mask[row], values[start:])


def encode(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    payloads = encode_mask(matrix)
    _gather(*(payload.numpy() for payload in payloads), as_bits(matrix).numpy())
    return payloads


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
    values, mask, offsets, bases = payloads
    runs = width // 32 if values.itemsize == 2 else 0
    ahead = TILE_ROWS * len(values) // len(mask)
    for i in range(height):
        flags, weights = mask[row + i, col // 8 :], out[i * stride :]
        at = segment_start(offsets, bases, row + i, col, PER_TILE)
        for run in range(runs):
            prefetch(values, at + ahead)
            prefetch(flags, 4 * run + TILE_ROWS * mask.shape[1])
            for byte in (4 * run, 4 * run + 2):
                low, high = flags[u64(byte)], flags[u64(byte + 1)]
                middle = at + count_ones(low)
                kept = concatenate(load(values, at, U8X16), load(values, middle, U8X16))
                spread = concatenate(
                    load(_SPREADS, 8 * low, U8X16), load(_SPREADS, 8 * high, U8X16)
                )
                store(weights, 8 * byte, shuffle_bytes(kept, spread))
                at = middle + count_ones(high)
        for place in range(32 * runs, width):
            present = flags[u64(place >> 3)] >> (place & 7) & 1
            weights[u64(place)] = values[u64(at)] * present
            at += present


_KERNELS = TileKernels(_decode_tile)


def decode(payloads: Sequence[torch.Tensor], out: torch.Tensor, runs: Runs | None = None) -> None:
    _KERNELS.decode(tuple(map(torch.Tensor.numpy, payloads)), out, runs)


def multiply(
    payloads: Sequence[torch.Tensor], x: torch.Tensor, bias: torch.Tensor | None, rows: int
) -> torch.Tensor:
    return _KERNELS.multiply(tuple(map(torch.Tensor.numpy, payloads)), x, bias, rows)
