"""`fixed12` in Triton. The table lives in four registers, and byte permutes look codes up in it."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from hf_sparse.formats.base import encode_on_cpu
from hf_sparse.kernels.on_gpu.exponents import merge_with_raw
from hf_sparse.kernels.on_gpu.instructions import pick_bytes, side_by_side
from hf_sparse.kernels.on_gpu.loads import load_tile
from hf_sparse.kernels.on_gpu.tiles import TileReader
from hf_sparse.kernels.runs import Runs


@triton.jit
def _open_rows(
    payloads: tl.tuple, row: tl.tensor, places: tl.tensor, cols: tl.tensor, col: tl.tensor
) -> tl.tuple:
    table: tl.tuple = ()
    for i in tl.static_range(4):
        table = table + (tl.load(payloads[1] + i).to(tl.uint32),)
    return table


@triton.jit
def _read_tile(
    payloads: tl.tuple,
    table: tl.tuple,
    row: tl.tensor,
    places: tl.tensor,
    cols: tl.tensor,
    col: tl.tensor,
    STEP: tl.constexpr,
    EVEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    codes = load_tile(payloads[0], tl.cdiv(cols, 8), row, places, col >> 3, STEP // 8, 1, EVEN)
    # Three bits of a code pick from each half of the table, and the fourth picks the half.
    within = codes.to(tl.uint32) & 0x77777777
    half = codes.to(tl.uint32) >> 1 & 0x44444444 | 0x32103210
    words: tl.tuple = ()
    for shift in tl.static_range(0, 32, 16):
        low = pick_bytes(table[0], table[1], within >> shift)
        high = pick_bytes(table[2], table[3], within >> shift)
        words = words + (pick_bytes(low, high, half >> shift),)
    return merge_with_raw(side_by_side(words, 1), payloads[2], row, places, cols, col, EVEN), table


READER = TileReader(_open_rows, _read_tile, rows=64, ragged_rows=64, step=128)


def encode(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return encode_on_cpu(__package__, matrix)


def decode(payloads: Sequence[torch.Tensor], out: torch.Tensor, runs: Runs | None = None) -> None:
    READER.decode(tuple(payloads[:3]), tuple(payloads[3:]), out, runs)


def multiply(
    payloads: Sequence[torch.Tensor], x: torch.Tensor, bias: torch.Tensor | None, rows: int
) -> torch.Tensor:
    return READER.multiply(tuple(payloads[:3]), tuple(payloads[3:]), x, bias, rows)
