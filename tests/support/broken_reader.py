"""A Triton tile reader that is wrong on purpose."""

import triton
import triton.language as tl

from hf_sparse.formats.bitmask.gpu import _read_tile


@triton.jit
def read_without_advancing(sections, state, fetched, TILING: tl.constexpr, VARIANT: tl.constexpr):
    tile, _ = _read_tile(sections, state, fetched, TILING, VARIANT)
    return tile, state
