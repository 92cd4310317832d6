"""Presents a stack of compressed experts to any implementation on the CPU as a lazy tensor.

Choosing experts and transposing only describe the result. The products that implementations use
then run in the exact kernel, an expert at a time. Any other use decodes, and runs as it always did.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hf_sparse.formats import CompressedTensor
from hf_sparse.nn.binding import Binding
from hf_sparse.nn.module import to_dense
from hf_sparse.torch_internals import (
    DisableTorchFunctionSubclass,
    grouped_mm,
    make_wrapper_subclass,
    tree_map_only,
)

Tensor = torch.Tensor

_DESCRIBING = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_cuda")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.__len__),
}


class Experts:
    """One weight of a module of experts, during one call."""

    def __init__(self, stored: CompressedTensor, binding: Binding, transposed: bool) -> None:
        self.stored, self.transposed, self.was_decoded = stored, transposed, False
        self._binding, self._payloads = binding, stored.ordered_payloads()

    def multiply(self, expert: int, x: Tensor, bias: Tensor | None, op: Any) -> Tensor | None:
        if not 0 <= expert < self.stored.shape[0]:
            return None
        return self._binding.multiply(self._payloads, x, bias, op, matrix=expert)

    def decode(self, experts: Sequence[int]) -> Tensor:
        self.was_decoded = True
        chosen = self.stored.select(torch.tensor(experts, dtype=torch.int64, device="cpu"))
        return to_dense(chosen, chosen.dtype, self.transposed)


class Undecoded(Tensor):
    """A lazy tensor of one or several experts. One numbered -1 is unused, and never decoded."""

    _weight: Experts
    _experts: list[int]
    _is_flipped: bool  # If true, this is the transpose of what the dense module holds.

    @staticmethod
    def __new__(
        cls, weight: Experts, experts: list[int], is_one: bool = False, is_flipped: bool = False
    ) -> "Undecoded":
        rows, cols = weight.stored.shape[1:][:: -1 if weight.transposed else 1]
        shape, strides = ((cols, rows), (1, cols)) if is_flipped else ((rows, cols), (cols, 1))
        if not is_one:
            shape, strides = (len(experts), *shape), (rows * cols, *strides)  # type: ignore[assignment]
        self = make_wrapper_subclass(
            cls, shape, strides, dtype=weight.stored.dtype, device=weight.stored.device
        )
        self._weight, self._experts, self._is_flipped = weight, experts, is_flipped
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            if func in _DESCRIBING:
                return func(*args, **kwargs)
            if func in _SHORTCUTS and (result := _SHORTCUTS[func](*args, **kwargs)) is not None:
                return result
            return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls._decoded, (args, kwargs or {}))
        return op(*args, **kwargs)

    def _decoded(self) -> Tensor:
        dense = self._weight.decode(self._experts)
        dense = dense[0] if self.dim() == 2 else dense
        return dense.mT if self._is_flipped else dense

    @property
    def _has_inputs_last(self) -> bool:
        return self._is_flipped == self._weight.transposed


def _index(whole: Any, index: Any) -> Tensor | None:
    if type(index) is Tensor and index.dtype in (torch.int64, torch.int32) and index.dim() <= 1:
        index = index.tolist()
    if not isinstance(whole, Undecoded) or whole.dim() != 3 or whole._is_flipped:
        return None
    if type(index) is int:
        return Undecoded(whole._weight, [whole._experts[index]], is_one=True)
    if type(index) is list and all(type(i) is int for i in index):
        return Undecoded(whole._weight, [whole._experts[i] for i in index])
    return None


def _transpose(weight: Any, *axes: Any, **named: Any) -> Tensor | None:
    if named or sorted(axes) != [-2, -1]:
        return None
    return Undecoded(weight._weight, weight._experts, weight.dim() == 2, not weight._is_flipped)


def _is_operand(weight: Any, dims: int, has_inputs_last: bool, x: Any) -> bool:
    return (
        isinstance(weight, Undecoded)
        and (weight.dim(), weight._has_inputs_last) == (dims, has_inputs_last)
        and type(x) is Tensor
    )


@functools.cache
def _dense_op(run: Callable[..., Tensor], transposed: bool, is_flipped: bool, *more: int) -> Any:
    """Wraps `run` for the order check. It is cached, since the check's results are kept by op."""

    def op(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        held = to_dense(matrix, matrix.dtype, transposed)
        return run(x, held, bias, lambda own: own.mT if is_flipped else own, *more)

    return op


def _each(
    weight: Undecoded, xs: Sequence[Tensor], bias: Any, run: Any, *more: int
) -> list[Tensor] | None:
    """Returns each expert's product with its own input, or None if any must be left to torch."""
    op, outs = _dense_op(run, weight._weight.transposed, weight._is_flipped, *more), []
    for expert, x in zip(weight._experts, xs, strict=True):
        if x.numel():
            if (out := weight._weight.multiply(expert, x, bias, op)) is None:
                return None
            outs.append(out)
    return outs or None


def _run_linear(x: Tensor, held: Tensor, bias: Any, flip: Any) -> Tensor:
    return torch.nn.functional.linear(x, flip(held), bias)


def _linear(x: Any, weight: Any = None, bias: Any = None) -> Tensor | None:
    outs = _each(weight, [x], bias, _run_linear) if _is_operand(weight, 2, True, x) else None
    return outs[0] if outs else None


def _run_matmul(x: Tensor, held: Tensor, bias: Any, flip: Any) -> Tensor:
    return x @ flip(held)


def _matmul(x: Any, weight: Any = None, **named: Any) -> Tensor | None:
    is_ours = not named and _is_operand(weight, 2, False, x)
    outs = _each(weight, [x], None, _run_matmul) if is_ours else None
    return outs[0] if outs else None


def _run_grouped(x: Tensor, held: Tensor, bias: Any, flip: Any) -> Tensor:
    """Runs the product as two groups, in case torch treats a lone one as a plain product."""
    ends = torch.tensor([len(x), 2 * len(x)], dtype=torch.int32, device="cpu")
    out = grouped_mm(x.repeat(2, 1), flip(held.repeat(2, 1, 1)), offs=ends)
    return out.view(2, len(x), -1)


def _grouped(x: Any, weight: Any, offs: Any = None, **named: Any) -> Tensor | None:
    if offs is None or any(value is not None for value in named.values()):
        return None
    if not _is_operand(weight, 3, False, x) or x.dim() != 2 or offs.shape != (len(weight),):
        return None
    *ends, last = offs.tolist()
    # torch pads the rows of its result to 16 bytes, and leaves those after the last group unset.
    if last != len(x) or weight.shape[2] % 8 or x.shape[1] % 8:
        return None
    outs = _each(weight, x.tensor_split(ends), None, _run_grouped)
    return torch.cat(outs) if outs else None


def _run_columns(x: Tensor, held: Tensor, bias: Any, flip: Any, count: int) -> Tensor:
    return torch.bmm(flip(held.repeat(count, 1, 1)), x.repeat(count, 1).unsqueeze(-1)).squeeze(-1)


def _run_rows(x: Tensor, held: Tensor, bias: Any, flip: Any, count: int) -> Tensor:
    return torch.bmm(x.repeat(count, 1).unsqueeze(1), flip(held.repeat(count, 1, 1))).squeeze(1)


def _batched(left: Any, right: Any = None, **named: Any) -> Tensor | None:
    """Runs a `bmm` that has one vector for each matrix, on either side of it."""
    if _is_operand(left, 3, True, right):
        weight, x, axis, run = left, right, 2, _run_columns
    elif _is_operand(right, 3, False, left):
        weight, x, axis, run = right, left, 1, _run_rows
    else:
        return None
    if named or x.dim() != 3 or len(x) != len(weight) or x.shape[axis] != 1:
        return None
    vectors = x.squeeze(axis)
    if not vectors.is_contiguous() or x.stride() != vectors.unsqueeze(axis).stride():
        return None
    outs = _each(weight, vectors.unbind(), None, run, len(weight))
    return torch.stack(outs).unsqueeze(axis) if outs else None


_SHORTCUTS: dict[Any, Callable[..., Tensor | None]] = {
    Tensor.__getitem__: _index,
    Tensor.transpose: _transpose,
    torch.nn.functional.linear: _linear,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    grouped_mm: _grouped,
    torch.bmm: _batched,
}
