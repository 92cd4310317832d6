"""`2:4` in Triton. Rows play no part: a program owns a run of groups."""

import torch
import triton
import triton.language as tl

from hf_sparse.bits.instructions import stack
from hf_sparse.bits.launch import launch
from hf_sparse.bits.views import as_bits, ceil_div
from hf_sparse.formats.two_four.reference import encode

__all__ = ["decode", "encode"]

_GROUPS = 1024


@triton.jit
def _two_four_decode_kernel(
    values_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    out_ptr: tl.tensor,
    groups: tl.tensor,
    GROUPS: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * GROUPS
    own = tl.minimum(groups - first, GROUPS).to(tl.int32)
    # A thread takes one byte of positions and its four values, so nothing changes hands.
    at = tl.max_contiguous(tl.arange(0, GROUPS // 2), 1)
    byte = tl.load(positions_ptr + first // 2 + at, mask=2 * at < own).to(tl.int32)
    codes = tl.reshape(tl.join(byte, byte >> 4), (GROUPS,))
    low_place, high_place = codes & 3, (codes >> 2) & 3
    at = tl.max_contiguous(tl.arange(0, 2 * GROUPS), 4)
    values = tl.load(values_ptr + 2 * first + at, mask=at < 2 * own)
    low, high = tl.split(tl.reshape(values, (GROUPS, 2)))
    zero = tl.zeros((GROUPS,), low.dtype)
    weights = (
        tl.where(low_place == 0, low, zero),
        tl.where(low_place == 1, low, tl.where(high_place == 1, high, zero)),
        tl.where(low_place == 2, low, tl.where(high_place == 2, high, zero)),
        tl.where(high_place == 3, high, zero),
    )
    at = tl.max_contiguous(tl.arange(0, 4 * GROUPS), 8)
    tl.store(out_ptr + 4 * first + at, tl.reshape(stack(weights, 2), (4 * GROUPS,)), at < 4 * own)


def decode(values: torch.Tensor, positions: torch.Tensor, out: torch.Tensor) -> None:
    groups = out.numel() // 4
    programs = ceil_div(groups, _GROUPS)
    launch(
        _two_four_decode_kernel, programs, values, positions, as_bits(out), groups, GROUPS=_GROUPS
    )
