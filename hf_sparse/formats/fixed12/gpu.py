"""`fixed12` in Triton. The table lives in four registers, and byte permutes look codes up in it."""

import torch
import triton
import triton.language as tl

from hf_sparse.formats.base import encode_on_cpu
from hf_sparse.kernels.on_gpu.codings import coding_of
from hf_sparse.kernels.on_gpu.exponents import ESCAPES, padded_words
from hf_sparse.kernels.on_gpu.instructions import halves, look_up, side_by_side
from hf_sparse.kernels.on_gpu.loads import load_tile, load_words
from hf_sparse.kernels.on_gpu.planes import merge
from hf_sparse.kernels.on_gpu.readers import TileReader
from hf_sparse.kernels.plans import Sections


@triton.jit
def _open_rows(
    sections: tl.tuple,
    rows: tl.tensor,
    strips: tl.tuple,
    cols: tl.tensor,
    col: tl.tensor,
    VARIANT: tl.constexpr,
) -> tl.tuple:
    return load_words(sections[2], 4)


@triton.jit
def _fetch_tile(
    sections: tl.tuple,
    strips: tl.tuple,
    cols: tl.tensor,
    col: tl.tensor,
    TILING: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tl.tuple:
    codes = load_tile(sections[3], padded_words(cols, 4), strips, col, 8, TILING.per_thread, TILING)
    raw = load_tile(sections[4], padded_words(cols, 8), strips, col, 4, TILING.per_thread, TILING)
    return codes, raw


@triton.jit
def _read_tile(
    sections: tl.tuple,
    state: tl.tuple,
    fetched: tl.tuple,
    TILING: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    return halves(merge(side_by_side(look_up(state, fetched[0]), 1), fetched[1], 8)), state


READER = TileReader(
    _open_rows,
    _fetch_tile,
    _read_tile,
    ESCAPES | dict.fromkeys(("table", "codes", "raw"), tl.uint32),
    step=128,
    ragged_rows=64,
    product_step=256,
    per_thread=16,
    coding=lambda plan: coding_of(8, plan.matrix.dtype),
)


def encode(matrix: torch.Tensor) -> Sections:
    return encode_on_cpu(__package__, matrix)
