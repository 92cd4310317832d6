"""The floating-point steps of a fused product.

The interpreter gets bf16 wrong, in `tl.dot` and in rounding, so there they go by way of the bits.
"""

import triton
import triton.language as tl

from hf_sparse.kernels.on_gpu.instructions import INTERPRETED


@triton.jit
def widen(value: tl.tensor) -> tl.tensor:
    if INTERPRETED and value.dtype == tl.bfloat16:
        return (value.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        return value.to(tl.float32)


@triton.jit
def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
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
        return tl.dot(widen(weights), widen(x), sums)
    else:
        return tl.dot(weights, x, sums)
