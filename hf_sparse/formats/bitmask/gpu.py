"""`bitmask` in Triton.

A program owns a block of segments, and a thread one byte of the mask at a time: a scan over the
segment's bytes tells it where its values start, and it stores its eight weights as one vector.
"""

import torch
import triton
import triton.language as tl

from hf_sparse.bits.instructions import count_ones, stack
from hf_sparse.bits.launch import launch
from hf_sparse.bits.tiling import (
    SEGMENT,
    load_starts,
    locate_block,
    plan_blocks,
    segment_items,
)
from hf_sparse.bits.views import as_bits
from hf_sparse.formats.bitmask.layout import PER_TILE
from hf_sparse.formats.bitmask.reference import encode

__all__ = ["decode", "encode"]

_BLOCK = 16


@triton.jit(do_not_specialize=["rows", "mask_width"])
def _bitmask_decode_kernel(
    values_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    bases_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    mask_width: tl.tensor,
    PER_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    DOWN: tl.constexpr,
) -> None:
    row, col, numbers = locate_block(rows, cols, BLOCK, DOWN)
    byte = tl.arange(0, SEGMENT // 8)
    at, inside = segment_items(mask_ptr, rows, mask_width, row, col, byte, 8, BLOCK, DOWN)
    flags = tl.load(at, mask=inside, other=0).to(tl.uint32)
    counts = count_ones(flags).to(tl.int32)
    values_ptr += load_starts(offsets_ptr, bases_ptr, numbers[:, None], PER_TILE)
    index = tl.cumsum(counts, axis=1) - counts
    weights: tl.tuple = ()
    for i in tl.static_range(8):
        present = flags & 1 << i != 0
        weights = weights + (tl.load(values_ptr + index, mask=present, other=0),)
        index += present.to(tl.int32)
    at, inside = segment_items(out_ptr, rows, cols, row, col, tl.arange(0, SEGMENT), 1, BLOCK, DOWN)
    tl.store(at, tl.reshape(stack(weights, 3), (BLOCK, SEGMENT)), mask=inside)


def decode(
    values: torch.Tensor,
    mask: torch.Tensor,
    offsets: torch.Tensor,
    bases: torch.Tensor,
    out: torch.Tensor,
) -> None:
    rows, cols = out.shape
    programs, down = plan_blocks(rows, cols, _BLOCK)
    launch(
        _bitmask_decode_kernel,
        programs,
        values,
        mask,
        offsets,
        bases,
        as_bits(out),
        rows,
        cols,
        mask.shape[1],
        PER_TILE=PER_TILE,
        BLOCK=_BLOCK,
        DOWN=down,
    )
