"""`bitmask` in numba. Threads take whole rows, and no loop branches on the mask."""

import numba
import numpy as np
import torch

from hf_sparse.bits.threads import parallel_kernel, serial_kernel
from hf_sparse.bits.views import as_bits
from hf_sparse.formats.bitmask.layout import PER_TILE
from hf_sparse.formats.bitmask.mask import encode_mask

u64 = np.uint64  # Unsigned indices spare numba its check for negative ones.


@serial_kernel
def _row_start(offsets: np.ndarray, bases: np.ndarray, row: int) -> int:
    return bases[row * offsets.shape[1] // PER_TILE] + (offsets[row, 0] & 0xFFFF)


@serial_kernel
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


@serial_kernel
def _scatter_row(values: np.ndarray, mask: np.ndarray, weights: np.ndarray) -> None:
    at = u64(0)
    for byte in range(len(weights) // 8):
        flags = np.int64(mask[byte])
        for i in range(8):
            weights[u64(8 * byte + i)] = values[at] * (flags >> i & 1)
            at += u64(flags >> i & 1)
    for col in range(len(weights) // 8 * 8, len(weights)):
        present = mask[col >> 3] >> (col & 7) & 1
        weights[col] = values[at] * present
        at += u64(present)


@parallel_kernel
def _gather(
    values: np.ndarray, mask: np.ndarray, offsets: np.ndarray, bases: np.ndarray, matrix: np.ndarray
) -> None:
    for row in numba.prange(len(matrix)):
        _gather_row(matrix[row], mask[row], values[_row_start(offsets, bases, np.int64(row)) :])


@parallel_kernel
def _scatter(
    values: np.ndarray, mask: np.ndarray, offsets: np.ndarray, bases: np.ndarray, out: np.ndarray
) -> None:
    for row in numba.prange(len(out)):
        _scatter_row(values[_row_start(offsets, bases, np.int64(row)) :], mask[row], out[row])


def encode(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    payloads = encode_mask(matrix)
    _gather(*(payload.numpy() for payload in payloads), as_bits(matrix).numpy())
    return payloads


def decode(
    values: torch.Tensor,
    mask: torch.Tensor,
    offsets: torch.Tensor,
    bases: torch.Tensor,
    out: torch.Tensor,
) -> None:
    _scatter(values.numpy(), mask.numpy(), offsets.numpy(), bases.numpy(), as_bits(out).numpy())
