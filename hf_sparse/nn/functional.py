"""Multiplies by a compressed weight."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from hf_sparse.errors import warn
from hf_sparse.formats import CompressedTensor
from hf_sparse.nn.fused import fused_product, suits_fused, why_not_fused

EXACT = "exact"
FUSED = "fused"

# From the input and the bias to the output.
Product = Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]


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
    product: Product = functools.partial(_exact_product, compressed)
    if check_matmul(matmul) == FUSED:
        if reason := why_not_fused(compressed, x.dtype):
            warn(f"{reason}, so this runs exact.")
        elif suits_fused(x, compressed, bias):
            product = functools.partial(fused_product, compressed)
    return differentiable(product, x, bias, compressed)


def _exact_product(
    compressed: CompressedTensor, x: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    return torch.nn.functional.linear(x, compressed.decompress(), bias)


def differentiable(
    product: Product, x: torch.Tensor, bias: torch.Tensor | None, compressed: CompressedTensor
) -> torch.Tensor:
    """`product(x, bias)`, with a backward pass for which no dense weight is kept."""
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _DecodeAgainInBackward.apply(x, bias, product, compressed)
    return product(x, bias)


class _DecodeAgainInBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        product: Product,
        compressed: CompressedTensor,
    ) -> torch.Tensor:
        ctx.compressed = compressed
        # The result may be a view, which autograd would not let the caller change in place.
        return product(x, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows = grad.reshape(grad.shape[:-1].numel(), grad.shape[-1])
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            # The forward pass ran in the gradient's dtype, which may not be the stored one.
            weight = ctx.compressed.decompress().to(grad.dtype)
            grad_x = rows.mm(weight).view(*grad.shape[:-1], weight.shape[1])
        if ctx.needs_input_grad[1]:
            grad_bias = rows.sum(0)
        return grad_x, grad_bias, None, None
