"""Sees which tokens each expert in a stack gets.

A stack has no module for each expert, and so nothing to hook. But every class of experts ends by
multiplying some rows by a view of one expert's matrix, and a view's address tells whose it is.
"""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hf_sparse.pruning.observers import Observer
from hf_sparse.pruning.replay import replaced_forwards
from hf_sparse.pruning.weights import Weight, each_matrix

_PRODUCTS = {
    *(torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__),
    *(torch.mm, torch.Tensor.mm, torch.bmm, torch.Tensor.bmm),
}


@contextlib.contextmanager
def one_expert_at_a_time(stacks: Iterable[Weight]) -> Iterator[None]:
    """Runs each class's own loop over its experts, and not a kernel that a decorator puts first.

    Those kernels hide the experts' inputs, and some take neither float32 nor gradients.
    """
    modules = {stack.module for stack in stacks}
    loops = {own: types.MethodType(inspect.unwrap(type(own).forward), own) for own in modules}
    with replaced_forwards(loops):
        yield


class ExpertObservers(TorchFunctionMode):
    """Inside `with`, it gives each expert that gets a token an observer, in `by_name`.

    A plain matrix of a module that is no linear layer, such as a router's, counts as one expert.
    """

    def __init__(self, kind: type[Observer], stacks: Mapping[str, Weight]) -> None:
        super().__init__()
        self._kind = kind
        self.by_name: dict[str, list[Observer | None]] = {
            name: [None] * (stack.experts or 1) for name, stack in stacks.items()
        }
        self._experts = {
            _place(matrix): (name, number)
            for name, stack in stacks.items()
            for number, matrix in enumerate(each_matrix(stack.matrices))
        }

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is nn.functional.linear and len(args) > 1:
            self._see(args[0], args[1])
        elif func in _PRODUCTS and len(args) == 2:
            self._see_product(*args)
        return func(*args, **(kwargs or {}))

    def _see_product(self, x: torch.Tensor, right: torch.Tensor) -> None:
        if right.dim() == 2:
            self._see(x, right.mT)
        elif x.dim() == right.dim() == 3 and len(x) == len(right):
            for rows, matrix in zip(x, right.mT, strict=True):
                self._see(rows, matrix)

    def _see(self, x: torch.Tensor, matrix: torch.Tensor) -> None:
        if (found := self._experts.get(_place(matrix))) is None:
            return
        observers, number = self.by_name[found[0]], found[1]
        # Llama 4 gives every expert every token, and zeroes those that go elsewhere.
        if (is_routed := x.ne(0).any(-1)).any():
            observer = observers[number] or self._kind(_as_layer(matrix))
            observer.update(x, is_routed)
            observers[number] = observer


class SplitOnce(TorchFunctionMode):
    """Inside `with`, indexing a stack by one expert's number takes from one `unbind` of it.

    Otherwise the backward pass would make a gradient as large as the stack for every expert.
    """

    def __init__(self, stacks: Iterable[Weight]) -> None:
        super().__init__()
        self._split = {id(stack.tensor): stack.tensor.unbind() for stack in stacks}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.__getitem__ and id(args[0]) in self._split and _is_number(args[1]):
            return self._split[id(args[0])][args[1]]
        return func(*args, **(kwargs or {}))


def _is_number(index: object) -> bool:
    if isinstance(index, torch.Tensor):
        return index.dim() == 0 and index.dtype in (torch.int32, torch.int64)
    return type(index) is int


def _place(matrix: torch.Tensor) -> tuple[object, ...]:
    """Returns what tells a view from any other. The strides tell a square from its transpose."""
    return matrix.data_ptr(), matrix.shape, matrix.stride()


def _as_layer(matrix: torch.Tensor) -> nn.Linear:
    layer = nn.Linear(matrix.shape[1], matrix.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(matrix.detach(), requires_grad=False)
    return layer
