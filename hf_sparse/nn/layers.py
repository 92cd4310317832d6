"""Linear layers that decode their weight in each forward pass."""

import torch
from torch import nn

from hf_sparse.formats import CompressedTensor
from hf_sparse.nn.binding import can_bind
from hf_sparse.nn.functional import DECODE, FUSED, IN_KERNEL, differentiable, needs_gradient
from hf_sparse.nn.fused import fused_product, suits_fused, why_not_fused
from hf_sparse.nn.module import CompressedModule, to_dense, weight_property


class CompressedLayer(CompressedModule):
    """The base of layers that multiply by one compressed matrix. Each supplies `dense_op`."""

    bias: nn.Parameter | None

    weight = weight_property("weight")

    @staticmethod
    def dense_op(x: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Makes the dense layer's own call, so that the same kernel sums in the same order."""
        raise NotImplementedError

    @property
    def compressed(self) -> CompressedTensor:
        return self.stored("weight")

    @property
    def format(self) -> str:
        return self._held["weight"].format

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # A module's own look-up takes a microsecond, so it is only for a bias held elsewhere.
        bias = self._parameters.get("bias") if "bias" in self._parameters else self.bias
        if needs_gradient(input, bias):
            return differentiable(self._product, input, bias, self.compressed)
        return self._product(input, bias)

    def _product(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        is_fused = self.matmul == FUSED
        if can_bind() and x.dtype is self.compute_dtype:
            binding, payloads = self.bound("weight")
            if (out := binding.multiply(payloads, x, bias, self.dense_op, is_fused)) is not None:
                return out
        compressed = self.compressed
        is_fused = is_fused and not why_not_fused(compressed, self.compute_dtype)
        if is_fused and suits_fused(x, compressed, bias):
            return fused_product(compressed, x, bias)
        return self._exact(compressed, x, bias)

    def route(self, name: str) -> str:
        if self.matmul == FUSED and not self.why_exact():
            return FUSED
        binding, stored = self.bound(name)[0], self.compressed
        if not binding.has_kernel or self.compute_dtype != stored.dtype:
            return DECODE
        token = torch.empty((1, 1, stored.shape[1]), dtype=stored.dtype, device="meta")
        is_known = binding.exact_product(token, self.bias is not None, self.dense_op)
        return IN_KERNEL if is_known else DECODE

    def _exact(
        self, compressed: CompressedTensor, x: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        if x.dim() <= 2 or x.is_contiguous() or torch.compiler.is_compiling():
            return self.dense_op(x, to_dense(compressed.decompress(), self.dtype_for(x)), bias)
        # For a strided batch, matmul chooses mm or bmm by whether the weight requires a gradient.
        with torch.inference_mode(False), torch.no_grad():
            matrix = to_dense(compressed.decompress(), self.dtype_for(x)).requires_grad_()
        with torch.no_grad():
            return self.dense_op(x, matrix, bias)

    def why_exact(self) -> str | None:
        return why_not_fused(self.compressed, self.compute_dtype) if self.matmul == FUSED else None

    def __repr__(self) -> str:
        outputs, inputs = self._held["weight"].matrix.shape
        return (
            f"{type(self).__name__}(in_features={inputs}, out_features={outputs}, "
            f"bias={self.bias is not None}, format={self.format})"
        )


class CompressedLinear(CompressedLayer, nn.Linear):  # type: ignore[misc]
    """An `nn.Linear` layer whose weight is compressed."""

    @staticmethod
    def dense_op(x: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return nn.functional.linear(x, matrix, bias)
