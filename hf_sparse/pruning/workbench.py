"""Holds one block of a model in float32, on the device that computes, while it is pruned."""

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from hf_sparse.pruning.observers import Observer, first_input, matrix_of
from hf_sparse.pruning.replay import Call, tensors_in
from hf_sparse.torch_internals import tree_map_only, version_of

_Observer = TypeVar("_Observer", bound=Observer)


class Workbench:
    """Inside `with`, the block holds copies of its tensors. Only `commit` changes the model."""

    def __init__(
        self, block: nn.Module, layers: Mapping[str, nn.Module], device: torch.device | None
    ) -> None:
        self.block, self.layers = block, layers
        self._device = device
        self.originals = {name: matrix_of(layer) for name, layer in layers.items()}
        tables: list[Any] = [t for m in block.modules() for t in (m._parameters, m._buffers)]
        self._tables = [(table, dict(table)) for table in tables]

    def __enter__(self) -> "Workbench":
        # Everything is copied first, so that the block is unchanged if memory runs out.
        copies = [self.load(own) for _, own in self._tables]
        for (table, _), copy in zip(self._tables, copies, strict=True):
            table.update(copy)
        return self

    def __exit__(self, *error: object) -> None:
        for table, own in self._tables:
            table.update(own)

    def load(self, tree: Any) -> Any:
        """Returns working copies of the tensors, since a block may add to its input in place."""

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            return tensor.detach().to(self._device, dtype, copy=True)

        return tree_map_only(torch.Tensor, copy, tree)

    def run(self, call: Call) -> Any:
        args, kwargs = self.load(call)
        return self.block.forward(*args, **kwargs)

    def outputs(self, calls: Sequence[Call]) -> list[Any]:
        """Returns each call's output, in the dtype and on the device of the hidden states."""
        return [_like_inputs(self.run(call), call) for call in calls]

    def observe(self, kind: type[_Observer], calls: Sequence[Call]) -> dict[str, _Observer]:
        """Runs the calls, and returns an observer for each layer that they reach, by name."""
        leaders = self._first_with_same_input(calls[0])
        own = {name: kind(self.layers[name]) for name in set(leaders.values())}
        with contextlib.ExitStack() as hooks:
            for observer in own.values():
                hooks.enter_context(observer)
            for call in calls if own else ():
                self.run(call)
        return {name: own[leader] for name, leader in leaders.items() if own[leader].tokens}

    def _first_with_same_input(self, call: Call) -> dict[str, str]:
        """Maps each layer to the first with its input, so that Q, K and V share one observer."""
        inputs: dict[str, list[tuple[torch.Tensor, int]]] = {name: [] for name in self.layers}

        def record(name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
            x = first_input(args, kwargs)
            inputs[name].append((x, version_of(x)))  # Holding it keeps its id from being reused.

        with contextlib.ExitStack() as hooks:
            for name, layer in self.layers.items():
                hook = functools.partial(record, name)
                hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            self.run(call)
        firsts: dict[object, str] = {}
        return {
            name: firsts.setdefault(tuple((id(x), version) for x, version in seen) or name, name)
            for name, seen in inputs.items()
        }

    def commit(self, names: Iterable[str]) -> None:
        """Rounds these layers' working weights to the model's dtype, and writes them to it."""
        rounded = {n: matrix_of(self.layers[n]).to(self.originals[n].dtype) for n in names}
        for name, matrix in rounded.items():
            if not matrix.isfinite().all():
                raise ValueError(
                    f"Pruning would leave infinity or NaN in {name}. If the model is float16, load "
                    "it as bfloat16 or float32. The blocks before it are already pruned."
                )
        for name, matrix in rounded.items():
            with torch.inference_mode(self.originals[name].is_inference()):
                self.originals[name].copy_(matrix)
            matrix_of(self.layers[name]).copy_(matrix)


def _like_inputs(output: Any, call: Call) -> Any:
    hidden = next((tensor for tensor in tensors_in(call) if tensor.is_floating_point()), None)
    if hidden is None:
        return output
    return tree_map_only(
        torch.Tensor, lambda t: t.to(hidden if t.is_floating_point() else hidden.device), output
    )
