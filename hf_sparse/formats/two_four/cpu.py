"""`2:4` in numba. Rows play no part: threads take runs of groups."""

import numba
import numpy as np
import torch

from hf_sparse.bits.threads import parallel_kernel, serial_kernel
from hf_sparse.bits.views import as_bits, magnitude_bits
from hf_sparse.formats.two_four.layout import POSITION_CODES, empty_payloads

u64 = np.uint64  # Unsigned indices spare numba its check for negative ones.

_CODES = np.array(POSITION_CODES, np.uint8)
_GROUPS_PER_TASK = 2048  # Even, so that no byte of positions is shared between threads.


@serial_kernel
def _encode_run(
    weights: np.ndarray, magnitude: int, values: np.ndarray, positions: np.ndarray
) -> None:
    byte = 0
    for group in range(len(weights) // 4):
        flags = 0
        for i in range(4):
            flags |= (weights[u64(4 * group + i)] & magnitude != 0) << i
        code = _CODES[u64(flags)]
        for i in range(2):
            place = code >> 2 * i & 3
            values[u64(2 * group + i)] = weights[u64(4 * group + place)] * (flags >> place & 1)
        byte = byte | code << 4 if group & 1 else code
        positions[u64(group >> 1)] = byte


@serial_kernel
def _decode_run(values: np.ndarray, positions: np.ndarray, weights: np.ndarray) -> None:
    for i in range(len(weights)):
        weights[i] = 0
    for group in range(len(weights) // 4):
        code = positions[u64(group >> 1)] >> 4 * (group & 1)
        for i in range(2):
            weights[u64(4 * group + (code >> 2 * i & 3))] = values[u64(2 * group + i)]


@parallel_kernel
def _encode(weights: np.ndarray, magnitude: int, values: np.ndarray, positions: np.ndarray) -> None:
    for task in numba.prange((len(weights) // 4 + _GROUPS_PER_TASK - 1) // _GROUPS_PER_TASK):
        group = np.int64(task) * _GROUPS_PER_TASK
        run = weights[4 * group : 4 * (group + _GROUPS_PER_TASK)]
        _encode_run(run, magnitude, values[2 * group :], positions[group // 2 :])


@parallel_kernel
def _decode(values: np.ndarray, positions: np.ndarray, weights: np.ndarray) -> None:
    for task in numba.prange((len(weights) // 4 + _GROUPS_PER_TASK - 1) // _GROUPS_PER_TASK):
        group = np.int64(task) * _GROUPS_PER_TASK
        run = weights[4 * group : 4 * (group + _GROUPS_PER_TASK)]
        _decode_run(values[2 * group :], positions[group // 2 :], run)


def encode(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    values, positions = empty_payloads(matrix)
    weights = as_bits(matrix).numpy().ravel()
    _encode(weights, magnitude_bits(matrix.dtype), values.numpy().ravel(), positions.numpy())
    return values, positions


def decode(values: torch.Tensor, positions: torch.Tensor, out: torch.Tensor) -> None:
    _decode(values.numpy().ravel(), positions.numpy(), as_bits(out).numpy().ravel())
