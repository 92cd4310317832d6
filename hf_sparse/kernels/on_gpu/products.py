"""The floating-point steps of a fused product.

The interpreter gets bf16 wrong, in `tl.dot` and in rounding, so there they go by way of the bits.
"""

import torch
import triton
import triton.language as tl

from hf_sparse.bits.views import ceil_div
from hf_sparse.kernels.on_gpu.instructions import INTERPRETED
from hf_sparse.kernels.on_gpu.launch import launch

_BLOCK = 128


@triton.jit
def _widen(value: tl.tensor) -> tl.tensor:
    if INTERPRETED and value.dtype == tl.bfloat16:
        return (value.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        return value.to(tl.float32)


@triton.jit
def _narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if INTERPRETED and dtype == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        rounded = tl.where(value == value, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return value.to(dtype)


@triton.jit
def dot(bits: tl.tensor, x: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """`sums + weights @ x`, where the int16 `bits` are weights of x's dtype."""
    weights = bits.to(x.dtype, bitcast=True)
    if INTERPRETED:
        return tl.dot(_widen(weights), _widen(x), sums)
    else:
        return tl.dot(weights, x, sums)


@triton.jit(do_not_specialize=["count", "rows", "splits"])
def _add_splits_kernel(
    sums_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    split = 0
    while split < splits:
        for i in tl.static_range(8):  # Eight loads in flight, or their latency would add up.
            wanted = (at < count) & (split + i < splits)
            total += tl.load(sums_ptr + (split + i).to(tl.int64) * count + at, wanted, other=0)
        split += 8
    if bias_ptr is not None:
        total += _widen(tl.load(bias_ptr + at % rows))
    tl.store(out_ptr + at, _narrow(total, out_ptr.dtype.element_ty), mask=at < count)


def add_splits(sums: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """Sums over the first axis in order, adds the bias, and rounds once."""
    out = sums.new_empty(sums.shape[1:], dtype=dtype)
    count, rows = out.numel(), out.shape[-1]
    programs = ceil_div(count, _BLOCK)
    launch(_add_splits_kernel, programs, sums, bias, out, count, rows, len(sums), BLOCK=_BLOCK)
    return out
