"""Multiplies by a compressed weight."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from hf_sparse.errors import SparseWarning
from hf_sparse.formats import CompressedTensor

EXACT = "exact"
FUSED = "fused"

# Takes the input, the decoded [outputs, inputs] weight and the bias.
DenseOp = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


def check_matmul(matmul: object) -> str:
    if matmul not in (EXACT, FUSED):
        raise ValueError(f"matmul is {matmul!r}. Use {EXACT!r} or {FUSED!r}.")
    return str(matmul)


def linear(
    x: torch.Tensor,
    compressed: CompressedTensor,
    bias: torch.Tensor | None = None,
    matmul: str = EXACT,
) -> torch.Tensor:
    """`torch.nn.functional.linear` with a compressed [outputs, inputs] weight."""
    if not isinstance(compressed, CompressedTensor):
        raise TypeError(f"linear takes what compress() returns, not {type(compressed).__name__}.")
    if len(compressed.shape) != 2:
        raise ValueError(f"linear takes an [outputs, inputs] weight, not {list(compressed.shape)}.")
    if check_matmul(matmul) == FUSED:
        message = f"{compressed.format} has no fused kernel, so it runs exact."
        warnings.warn(message, SparseWarning, stacklevel=2)
    return exact_product(torch.nn.functional.linear, x, compressed.decompress, bias)


def exact_product(
    dense_op: DenseOp,
    x: torch.Tensor,
    decode: Callable[[], torch.Tensor],
    bias: torch.Tensor | None,
) -> torch.Tensor:
    """Decodes and calls `dense_op`, keeping no dense weight for the backward pass."""
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _DecodeAgainInBackward.apply(x, bias, dense_op, decode)
    with torch.no_grad():
        return dense_op(x, decode(), bias)


class _DecodeAgainInBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        dense_op: DenseOp,
        decode: Callable[[], torch.Tensor],
    ) -> torch.Tensor:
        ctx.decode = decode
        # The result may be a view, which autograd would not let the caller change in place.
        return dense_op(x, decode(), bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows = grad.reshape(grad.shape[:-1].numel(), grad.shape[-1])
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            # Under autocast the forward pass ran in the gradient's dtype, not the weight's.
            weight = ctx.decode().detach().to(grad.dtype)
            grad_x = rows.mm(weight).view(*grad.shape[:-1], weight.shape[1])
        if ctx.needs_input_grad[1]:
            grad_bias = rows.sum(0)
        return grad_x, grad_bias, None, None
