"""The two `torch.library` ops through which every format's kernels run: decode and multiply."""

from collections.abc import Sequence

import torch

from hf_sparse.backend import kernels
from hf_sparse.bits.views import matrix_shape
from hf_sparse.formats.table import FORMATS

Tensors = Sequence[torch.Tensor]

_LIBRARY = torch.library.Library("hf_sparse", "FRAGMENT")
_LIBRARY.define("decode(Tensor[] payloads, str format, int[] shape, ScalarType dtype) -> Tensor")
_LIBRARY.define(
    "multiply(Tensor[] payloads, str format, Tensor x, Tensor? bias, int rows) -> Tensor"
)

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _is_unobserved(tensor: torch.Tensor) -> bool:
    """Whether nothing traces or fakes this call. The dispatcher costs as much as a small layer."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) not in _PLAIN
        or tensor.is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def decode(
    payloads: Tensors, format: str, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """A new tensor for each call, so that threads and streams share nothing."""
    run = _decode if _is_unobserved(payloads[0]) else torch.ops.hf_sparse.decode.default
    return run(payloads, format, shape, dtype)


def multiply(
    payloads: Tensors, format: str, x: torch.Tensor, bias: torch.Tensor | None, rows: int
) -> torch.Tensor:
    """`x @ weight.T + bias` in one fused kernel. Shapes, dtypes and devices must already agree."""
    run = _multiply if _is_unobserved(x) else torch.ops.hf_sparse.multiply.default
    return run(payloads, format, x, bias, rows)


def _decode_result(
    payloads: Tensors, format: str, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=payloads[0].device)


def _decode(
    payloads: Tensors, format: str, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    out = _decode_result(payloads, format, shape, dtype)
    if out.numel():
        matrix = out if len(shape) == 2 else out.view(matrix_shape(shape))
        kernels(FORMATS[format].package, out.device).decode(_contiguous(payloads), matrix)
    return out


def _multiply_result(
    payloads: Tensors, format: str, x: torch.Tensor, bias: torch.Tensor | None, rows: int
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], rows))


def _multiply(
    payloads: Tensors, format: str, x: torch.Tensor, bias: torch.Tensor | None, rows: int
) -> torch.Tensor:
    bias = None if bias is None else bias.contiguous()
    module = kernels(FORMATS[format].package, x.device)
    return module.multiply(_contiguous(payloads), x.contiguous(), bias, rows)


def _contiguous(payloads: Tensors) -> list[torch.Tensor]:
    return [payload.contiguous() for payload in payloads]


_LIBRARY.impl("decode", _decode, "CompositeExplicitAutograd")
_LIBRARY.impl("multiply", _multiply, "CompositeExplicitAutograd")
torch.library.register_fake("hf_sparse::decode", _decode_result, lib=_LIBRARY)
torch.library.register_fake("hf_sparse::multiply", _multiply_result, lib=_LIBRARY)
