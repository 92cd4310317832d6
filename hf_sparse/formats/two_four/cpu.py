"""`2:4` in numba. 16-bit values expand by byte shuffles."""

from collections.abc import Sequence

import numba
import numpy as np
import torch

from hf_sparse.bits.views import as_bits, magnitude_bits
from hf_sparse.formats.two_four.layout import POSITION_CODES, empty_payloads
from hf_sparse.kernels.on_cpu.intrinsics import prefetch
from hf_sparse.kernels.on_cpu.threads import inner_kernel, parallel_kernel
from hf_sparse.kernels.on_cpu.tiles import TILE_ROWS, Arrays, TileKernels
from hf_sparse.kernels.on_cpu.vectors import U8X16, concatenate, load, shuffle_bytes, store
from hf_sparse.kernels.runs import Runs

u64 = np.uint64  # Unsigned indices spare numba its check for negative ones.

_CODES = np.array(POSITION_CODES, np.uint8)


def _spreads() -> np.ndarray:
    """For each byte of positions, the shuffle that spreads four 16-bit values to their places.

    The first 256 take them from the low half of sixteen bytes, and the rest from the high half.
    """
    spreads, codes = np.full((2, 256, 8), 0x8080, np.uint16), np.arange(256)
    for half in range(2):
        for value in range(4):
            places = value // 2 * 4 + (codes >> 2 * value & 3)
            spreads[half, codes, places] = 0x0100 + 0x0202 * (4 * half + value)
    return spreads


_SPREADS = _spreads()


@inner_kernel
def _encode_row(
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


@parallel_kernel
def _encode(matrix: np.ndarray, magnitude: int, values: np.ndarray, positions: np.ndarray) -> None:
    for row in numba.prange(len(matrix)):
        _encode_row(matrix[row], magnitude, values[row], positions[row])


def encode(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    values, positions = empty_payloads(matrix)
    _encode(
        as_bits(matrix).numpy(), magnitude_bits(matrix.dtype), values.numpy(), positions.numpy()
    )
    return values, positions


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
    values, positions = payloads
    runs = width // 64 if values.itemsize == 2 else 0
    for i in range(height):
        own, codes = values[row + i, col // 2 :], positions[row + i, col // 8 :]
        weights = out[i * stride :]
        for run in range(runs):
            prefetch(own, 32 * run + TILE_ROWS * values.shape[1])
            prefetch(codes, 8 * run + TILE_ROWS * positions.shape[1])
            for pair in range(4):
                byte = 8 * run + 2 * pair
                low, high = 8 * codes[u64(byte)], 8 * (256 + codes[u64(byte + 1)])
                kept = load(own, 4 * byte, U8X16)
                spread = concatenate(load(_SPREADS, low, U8X16), load(_SPREADS, high, U8X16))
                store(weights, 8 * byte, shuffle_bytes(concatenate(kept, kept), spread))
        for group in range(16 * runs, width // 4):
            code = codes[u64(group >> 1)] >> 4 * (group & 1)
            for place in range(4):
                weights[u64(4 * group + place)] = 0
            for value in range(2):
                weights[u64(4 * group + (code >> 2 * value & 3))] = own[u64(2 * group + value)]


_KERNELS = TileKernels(_decode_tile)


def decode(payloads: Sequence[torch.Tensor], out: torch.Tensor, runs: Runs | None = None) -> None:
    _KERNELS.decode(tuple(map(torch.Tensor.numpy, payloads)), out, runs)


def multiply(
    payloads: Sequence[torch.Tensor], x: torch.Tensor, bias: torch.Tensor | None, rows: int
) -> torch.Tensor:
    return _KERNELS.multiply(tuple(map(torch.Tensor.numpy, payloads)), x, bias, rows)
