"""`fixed12` in numba. One byte shuffle looks up 32 codes."""

from collections.abc import Sequence

import numba
import numpy as np
import torch

from hf_sparse.bits.views import ceil_div
from hf_sparse.formats.fixed12.layout import choose_codes
from hf_sparse.kernels.exponents import SYMBOL_OF_EXPONENT
from hf_sparse.kernels.on_cpu import exponents
from hf_sparse.kernels.on_cpu.exponents import merge_one, store_merged, write_escapes
from hf_sparse.kernels.on_cpu.intrinsics import prefetch
from hf_sparse.kernels.on_cpu.threads import inner_kernel, parallel_kernel
from hf_sparse.kernels.on_cpu.tiles import TILE_ROWS, Arrays, TileKernels
from hf_sparse.kernels.on_cpu.vectors import (
    U8X16,
    U8X32,
    concatenate,
    extend,
    load,
    shuffle_bytes,
    view,
)
from hf_sparse.kernels.runs import Runs

u64 = np.uint64  # Unsigned indices spare numba its check for negative ones.


@inner_kernel
def _encode_row(weights: np.ndarray, code_of_exponent: np.ndarray, codes: np.ndarray) -> None:
    for at in range(len(codes)):
        byte = 0
        for i in range(2):
            if 2 * at + i < len(weights):
                byte |= code_of_exponent[u64(weights[u64(2 * at + i)] >> 7 & 0xFF)] << 4 * i
        codes[at] = byte


@parallel_kernel
def _encode(matrix: np.ndarray, code_of_exponent: np.ndarray, codes: np.ndarray) -> None:
    for row in numba.prange(len(matrix)):
        _encode_row(matrix[row], code_of_exponent, codes[row])


def encode(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    counts = exponents.count_symbols(matrix)
    coded, code_of_symbol, table = choose_codes(counts.sum(0))
    codes = matrix.new_empty((len(matrix), ceil_div(matrix.shape[1], 8)), dtype=torch.int32)
    weights = matrix.view(torch.uint16).numpy()
    _encode(weights, code_of_symbol[SYMBOL_OF_EXPONENT], codes.numpy().view(np.uint8))
    return codes, table, *exponents.take_apart(matrix, counts, coded)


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
    codes, table, raw, escapes, escape_starts = payloads
    symbols = concatenate(load(table, 0, U8X16), load(table, 0, U8X16))
    for i in range(height):
        own, raw_bytes, weights = codes[row + i, col // 2 :], raw[row + i, col:], out[i * stride :]
        for run in range(width // 32):
            prefetch(own, 16 * run + TILE_ROWS * codes.shape[1])
            prefetch(raw_bytes, 32 * run + TILE_ROWS * raw.shape[1])
            pairs = extend(load(own, 16 * run, U8X16))
            found = shuffle_bytes(symbols, view((pairs | pairs << 4) & 0x0F0F, U8X32))
            store_merged(found, load(raw_bytes, 32 * run, U8X32), weights, 32 * run)
        for at in range(width // 32 * 32, width):
            weights[at] = merge_one(table[own[at // 2] >> at % 2 * 4 & 0x0F], raw_bytes[at])
        write_escapes(escapes, escape_starts, (row + i) * cols + col, width, weights)


_KERNELS = TileKernels(_decode_tile)


def _arrays(payloads: Sequence[torch.Tensor]) -> Arrays:
    codes, table, raw, escapes, starts = (part.numpy() for part in payloads)
    return codes.view(np.uint8), table.view(np.uint8), raw.view(np.uint8), escapes, starts


def decode(payloads: Sequence[torch.Tensor], out: torch.Tensor, runs: Runs | None = None) -> None:
    _KERNELS.decode(_arrays(payloads), out, runs)


def multiply(
    payloads: Sequence[torch.Tensor], x: torch.Tensor, bias: torch.Tensor | None, rows: int
) -> torch.Tensor:
    return _KERNELS.multiply(_arrays(payloads), x, bias, rows)
