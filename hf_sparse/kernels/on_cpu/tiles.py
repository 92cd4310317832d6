"""Turns a format's tile decoder into its two CPU kernels: decode, and the fused product.

A tile is up to TILE_ROWS by TILE_COLS weights, and starts on a segment. The product decodes one
into 32 KB of stack, which stays in the cache, and multiplies it by each row of the batch.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch

from hf_sparse.bits.views import as_bits
from hf_sparse.kernels.on_cpu.intrinsics import opaque, stack_array
from hf_sparse.kernels.on_cpu.pages import prefer_huge_pages
from hf_sparse.kernels.on_cpu.threads import inner_kernel, parallel_kernel, variant
from hf_sparse.kernels.on_cpu.vectors import (
    F32X8,
    U16X16,
    load,
    multiply_add,
    store,
    sum_lanes,
    widen_bfloat16,
    widen_float16,
    zeros,
)
from hf_sparse.kernels.runs import Runs

TILE_ROWS = 4
TILE_COLS = 4096

_LANES = 16
_STRIDE = TILE_COLS + 32  # Rows 4096 bytes apart would compete for the same cache sets.
_TILE_ITEMS = TILE_ROWS * _STRIDE
_ROWS_PER_TASK = 16
_WHOLE = np.zeros(1, np.int64), np.zeros(1, np.int64)

Arrays = tuple[Any, ...]

# Each format's copy of the kernels below has its own functions under these names.
_decode_tile: Any = None
_decode_task: Any = None
_multiply_task: Any = None


@inner_kernel
def _widen(bits: Any, is_float16: bool) -> tuple[Any, Any]:
    return widen_float16(bits) if is_float16 else widen_bfloat16(bits)


@inner_kernel
def _widen_inputs(x: np.ndarray, is_float16: bool, wide: np.ndarray) -> None:
    """float32 in the lane order that `_widen` gives the weights, and padded with zeros."""
    last = stack_array(_LANES, np.int16)
    for item in range(len(x)):
        whole = x.shape[1] // _LANES * _LANES
        for i in range(_LANES):
            last[i] = x[item, whole + i] if whole + i < x.shape[1] else 0
        for col in range(0, x.shape[1], _LANES):
            bits = load(x[item], col, U16X16) if col < whole else load(last, 0, U16X16)
            first, second = _widen(bits, is_float16)
            store(wide[item], col, first)
            store(wide[item], col + _LANES // 2, second)


@inner_kernel
def _accumulate(bits: Any, is_float16: bool, inputs: Any, sums: Any) -> tuple[Any, Any]:
    first, second = _widen(bits, is_float16)
    return multiply_add(first, inputs[0], sums[0]), multiply_add(second, inputs[1], sums[1])


@inner_kernel
def _dot_tile(tile: np.ndarray, width: int, x: np.ndarray, is_float16: bool) -> tuple[Any, ...]:
    s0 = s1 = s2 = s3 = zeros(F32X8), zeros(F32X8)
    col, step = 0, opaque(_LANES)
    while col < width:
        inputs = load(x, col, F32X8), load(x, col + _LANES // 2, F32X8)
        s0 = _accumulate(load(tile, col, U16X16), is_float16, inputs, s0)
        s1 = _accumulate(load(tile, col + _STRIDE, U16X16), is_float16, inputs, s1)
        s2 = _accumulate(load(tile, col + 2 * _STRIDE, U16X16), is_float16, inputs, s2)
        s3 = _accumulate(load(tile, col + 3 * _STRIDE, U16X16), is_float16, inputs, s3)
        col += step
    return sum_lanes(*s0), sum_lanes(*s1), sum_lanes(*s2), sum_lanes(*s3)


def _decode_rows(payloads: Arrays, first: int, end: int, cols: int, out: np.ndarray) -> None:
    for row in range(first, end, TILE_ROWS):
        for col in range(0, cols, TILE_COLS):
            height, width = min(TILE_ROWS, end - row), min(TILE_COLS, cols - col)
            at = (row - first) * cols + col
            _decode_tile(payloads, cols, row, col, height, width, out[at:], cols)


def _multiply_rows(
    payloads: Arrays, first: int, cols: int, x: np.ndarray, is_float16: bool, out: np.ndarray
) -> None:
    tile, rows = stack_array(_TILE_ITEMS, np.int16), out.shape[1]
    for row in range(first, min(first + _ROWS_PER_TASK, rows), TILE_ROWS):
        for col in range(0, cols, TILE_COLS):
            height, width = min(TILE_ROWS, rows - row), min(TILE_COLS, cols - col)
            # What the decoder leaves unwritten could be NaN, which a zero input would not cancel.
            for i in range(TILE_ROWS):
                for at in range(width // _LANES * _LANES if i < height else 0, width, _LANES):
                    store(tile, i * _STRIDE + at, zeros(U16X16))
            _decode_tile(payloads, cols, row, col, height, width, tile, _STRIDE)
            for item in range(len(x)):
                sums = _dot_tile(tile, width, x[item, col:], is_float16)
                for i in range(height):
                    out[item, row + i] = out[item, row + i] + sums[i] if col else sums[i]


def _decode(
    payloads: Arrays,
    sources: np.ndarray,
    places: np.ndarray,
    height: int,
    rows: int,
    cols: int,
    out: np.ndarray,
) -> None:
    for task in numba.prange(len(sources) * ((height + _ROWS_PER_TASK - 1) // _ROWS_PER_TASK)):
        # Runs take turns, so that skipped ones leave no thread idle.
        within, run = divmod(np.int64(task), len(sources))
        skipped = within * _ROWS_PER_TASK
        if 0 <= sources[run] < rows:
            first = sources[run] * height + skipped
            end = min(first + min(_ROWS_PER_TASK, height - skipped), rows)
            _decode_task(payloads, first, end, cols, out[(places[run] * height + skipped) * cols :])


def _multiply(payloads: Arrays, x: np.ndarray, is_float16: bool, out: np.ndarray) -> None:
    batch, cols = x.shape
    wide = np.empty((batch, (cols + _LANES - 1) // _LANES * _LANES), np.float32)
    _widen_inputs(x, is_float16, wide)
    for task in numba.prange((out.shape[1] + _ROWS_PER_TASK - 1) // _ROWS_PER_TASK):
        _multiply_task(payloads, np.int64(task) * _ROWS_PER_TASK, cols, wide, is_float16, out)


class TileKernels:
    """`decode_tile(payloads, cols, row, col, height, width, out, stride)` is an inner kernel.

    It writes the weight at (row + i, col + j) to `out[i * stride + j]`, and nothing else.
    """

    def __init__(self, decode_tile: Callable[..., None]) -> None:
        label = decode_tile.__module__.split(".")[-2]
        decoding = inner_kernel(variant(_decode_rows, label, _decode_tile=decode_tile))
        multiplying = inner_kernel(variant(_multiply_rows, label, _decode_tile=decode_tile))
        self._decode = parallel_kernel(variant(_decode, label, _decode_task=decoding))
        self._multiply = parallel_kernel(variant(_multiply, label, _multiply_task=multiplying))

    def decode(self, payloads: Arrays, out: torch.Tensor, runs: Runs | None) -> None:
        rows, cols = out.shape
        prefer_huge_pages(out)
        chosen = (runs[0].numpy(), runs[1].numpy(), *runs[2:]) if runs else (*_WHOLE, rows, rows)
        self._decode(payloads, *chosen, cols, as_bits(out).numpy().ravel())

    def multiply(
        self, payloads: Arrays, x: torch.Tensor, bias: torch.Tensor | None, rows: int
    ) -> torch.Tensor:
        *batch, cols = x.shape
        sums = np.empty((*batch, rows), np.float32)
        inputs = x.view(torch.int16).numpy().reshape(-1, cols)
        self._multiply(payloads, inputs, x.dtype == torch.float16, sums.reshape(-1, rows))
        out = torch.from_numpy(sums)
        return (out if bias is None else out.add_(bias)).to(x.dtype)
