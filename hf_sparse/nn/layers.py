"""Linear and Conv1D layers that decode their weight in each forward pass."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from transformers.pytorch_utils import Conv1D

from hf_sparse.errors import SparseWarning
from hf_sparse.formats import CompressedTensor
from hf_sparse.nn.functional import FUSED, differentiable
from hf_sparse.nn.fused import fused_product, suits_fused, why_not_fused
from hf_sparse.nn.weight import ReadOnlyWeight, refuse_write

_PAYLOAD_PREFIX = "weight_"


class CompressedLayer(nn.Module):
    """Holds an [outputs, inputs] matrix as parameters named `weight_<part>`.

    They are integers, so no `.to(dtype)` can cast them, and parameters, so offloading moves them.
    """

    transposed: ClassVar[bool]  # Whether the dense layer's weight is [inputs, outputs].
    bias: nn.Parameter | None
    format: str
    matmul: str
    compute_dtype: torch.dtype  # The dtype that the dense layer's weight would have by now.
    _dense_class: type[nn.Module]
    _matrix_shape: torch.Size
    _stored_dtype: torch.dtype
    _parts: tuple[str, ...]

    @staticmethod
    def dense_op(x: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Exactly what the dense layer calls, so that the same kernel sums in the same order."""
        raise NotImplementedError

    @property
    def compressed(self) -> CompressedTensor:
        payloads: Any = {part: self._parameters[_PAYLOAD_PREFIX + part] for part in self._parts}
        return CompressedTensor(self.format, self._matrix_shape, self._stored_dtype, payloads)

    @property
    def weight(self) -> torch.Tensor:
        compressed = self.compressed
        decode = functools.partial(_dense_weight, compressed, self.compute_dtype, self.transposed)
        if torch.compiler.is_compiling():
            return decode()
        shape = compressed.shape[::-1] if self.transposed else compressed.shape
        like = torch.empty(shape, dtype=self.compute_dtype, device="meta")
        return ReadOnlyWeight(decode, like, compressed.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            refuse_write()
        super().__setattr__(name, value)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        compressed, bias = self.compressed, self.bias
        is_fused = self.matmul == FUSED and not why_not_fused(compressed, self.compute_dtype)
        product = (
            fused_product if is_fused and suits_fused(input, compressed, bias) else self._exact
        )
        return differentiable(functools.partial(product, compressed), input, bias, compressed)

    def _exact(
        self, compressed: CompressedTensor, x: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        if x.dim() <= 2 or x.is_contiguous() or torch.compiler.is_compiling():
            return self.dense_op(x, _decode(compressed, self.compute_dtype), bias)
        # For a strided batch, matmul chooses mm or bmm by whether the weight requires a gradient.
        with torch.inference_mode(False), torch.no_grad():
            matrix = _decode(compressed, self.compute_dtype).requires_grad_()
        with torch.no_grad():
            return self.dense_op(x, matrix, bias)

    def why_exact(self) -> str | None:
        """Why the layer runs exact although "fused" was asked for, if it does."""
        return why_not_fused(self.compressed, self.compute_dtype) if self.matmul == FUSED else None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        probe = torch.empty(0, dtype=self.compute_dtype, device=self.compressed.device)
        if fn(probe.to(torch.int16)).dtype != torch.int16:
            raise RuntimeError("Module.type() would cast compressed bytes. Use .to(dtype).")
        was_fused = not self.why_exact()
        self.compute_dtype = fn(probe).dtype
        super()._apply(fn, recurse)
        if was_fused and (reason := self.why_exact()):
            warnings.warn(f"hf_sparse: {reason}, so layers now run exact.", SparseWarning, 1)
        return self

    def __repr__(self) -> str:
        outputs, inputs = self._matrix_shape
        return (
            f"{type(self).__name__}(in_features={inputs}, out_features={outputs}, "
            f"bias={self.bias is not None}, format={self.format})"
        )


class CompressedLinear(CompressedLayer, nn.Linear):  # type: ignore[override, misc]
    transposed = False

    @staticmethod
    def dense_op(x: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return nn.functional.linear(x, matrix, bias)


class CompressedConv1D(CompressedLayer, Conv1D):
    transposed = True

    @staticmethod
    def dense_op(x: torch.Tensor, matrix: torch.Tensor, bias: Any) -> torch.Tensor:
        product = torch.addmm(bias, x.view(-1, x.shape[-1]), _transpose(matrix))
        return product.view(*x.shape[:-1], len(matrix))

    def forward(self, x: torch.Tensor) -> torch.Tensor:  # Callers may name the argument.
        return super().forward(x)


# By exact class: a subclass may compute something else, or have methods that would be lost.
_COMPRESSED_CLASSES: dict[type[nn.Module], type[CompressedLayer]] = {
    nn.Linear: CompressedLinear,
    NonDynamicallyQuantizableLinear: CompressedLinear,
    Conv1D: CompressedConv1D,
}


def _transpose(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.t().clone(memory_format=torch.contiguous_format)


def _decode(compressed: CompressedTensor, dtype: torch.dtype) -> torch.Tensor:
    matrix = compressed.decompress()
    return matrix if matrix.dtype == dtype else matrix.to(dtype)


def _dense_weight(
    compressed: CompressedTensor, dtype: torch.dtype, transposed: bool
) -> torch.Tensor:
    matrix = _decode(compressed, dtype)
    return _transpose(matrix) if transposed else matrix


def compressed_layers(model: nn.Module) -> dict[str, CompressedLayer]:
    """By the name of their weight."""
    layers = ((name, m) for name, m in model.named_modules() if isinstance(m, CompressedLayer))
    return {f"{name}.weight".lstrip("."): layer for name, layer in layers}


def payload_name(weight_name: str, part: str) -> str:
    return weight_name.removesuffix("weight") + _PAYLOAD_PREFIX + part


def is_replaceable(layer: nn.Module) -> bool:
    return type(layer) in _COMPRESSED_CLASSES and "weight" in layer._parameters


def is_transposed(layer: nn.Module) -> bool:
    return isinstance(layer, Conv1D)


def compress_layer(
    layer: Any, compressed: CompressedTensor, compute_dtype: torch.dtype, matmul: str
) -> None:
    """Turns a dense layer into a compressed one in place, so hooks and references to it last."""
    del layer.weight
    layer._dense_class = type(layer)
    layer.__class__ = _COMPRESSED_CLASSES[type(layer)]
    layer.format, layer.matmul, layer.compute_dtype = compressed.format, matmul, compute_dtype
    layer._matrix_shape, layer._stored_dtype = compressed.shape, compressed.dtype
    layer._parts = tuple(compressed.payloads)
    for part, payload in compressed.payloads.items():
        layer.register_parameter(_PAYLOAD_PREFIX + part, nn.Parameter(payload, requires_grad=False))


def restore_layer(layer: Any) -> None:
    """Undoes `compress_layer`."""
    weight = _dense_weight(layer.compressed, layer.compute_dtype, layer.transposed)
    for part in layer._parts:
        delattr(layer, _PAYLOAD_PREFIX + part)
    layer.__class__ = layer._dense_class
    for name in CompressedLayer.__annotations__:
        vars(layer).pop(name, None)
    layer.weight = nn.Parameter(weight)
    if "bias" in layer._parameters:  # Optimisers know parameters by their order.
        layer._parameters["bias"] = layer._parameters.pop("bias")
