"""Finds the weights of a model that can be compressed, and compresses or restores each in place."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from hf_sparse.formats import CompressedTensor
from hf_sparse.nn.kinds import LayerKind, kind_of
from hf_sparse.nn.marker import MARKER, make_marker
from hf_sparse.nn.module import CompressedModule


class Slot(NamedTuple):
    """One weight of a module whose kind is registered, whether it is compressed or not."""

    module: Any  # It is an `nn.Module` whose class changes in place, which no type can express.
    attribute: str = "weight"

    @property
    def is_linear(self) -> bool:
        kind = kind_of(self.module)
        return kind is not None and kind.is_linear

    @property
    def is_embedding(self) -> bool:
        kind = kind_of(self.module)
        return kind is not None and kind.is_embedding

    @property
    def is_transposed(self) -> bool:
        """Returns whether the dense weight is [..., inputs, outputs]."""
        kind = kind_of(self.module)
        return kind is not None and kind.is_transposed(self.module)

    @property
    def is_compressed(self) -> bool:
        return self.attribute in vars(self.module).get("_held", ())

    @property
    def is_replaceable(self) -> bool:
        """Returns whether the weight is a dense parameter that `compress` can replace."""
        return self.attribute in self.module._parameters and self._compressed_class() is not None

    @property
    def weight(self) -> torch.Tensor:
        return getattr(self.module, self.attribute)

    @property
    def stored(self) -> CompressedTensor:
        return self.module.stored(self.attribute)

    def _kind(self) -> LayerKind:
        if (kind := kind_of(self.module)) is None:
            raise TypeError(f"No layer kind is registered for {type(self.module).__name__}.")
        return kind

    def _compressed_class(self) -> type[CompressedModule] | None:
        if isinstance(self.module, CompressedModule):
            return type(self.module)
        kind = kind_of(self.module)
        return None if kind is None else kind.compressed_class(self.module)

    def compress(self, stored: CompressedTensor, compute_dtype: torch.dtype, matmul: str) -> None:
        """Replaces the weight with `stored` in place, so that the module's hooks and users last."""
        module, name, kind = self.module, self.attribute, self._kind()
        transposed = kind.is_transposed(module)
        dense, place = module._parameters[name], list(module._parameters).index(name)
        if not isinstance(module, CompressedModule):
            dense_class = type(module)
            _change_class(module, self._compressed_class())
            module._dense_class, module._held, module._payload_names = dense_class, {}, {}
            # The marker takes the weight's place, since models go by their first parameter.
            entries = list(module._parameters.items())
            entries.insert(
                place, (MARKER, make_marker(compute_dtype, "cpu", not dense.requires_grad))
            )
            module._parameters.clear()
            module._parameters.update(entries)
        kind.on_compress(module, name, module._parameters.pop(name))
        module.transposed, module.matmul = transposed, matmul
        module.hold(name, stored, compute_dtype)

    def replace(self, stored: CompressedTensor) -> None:
        """Gives a compressed weight other payloads, which may be of another layout."""
        self.module.hold(self.attribute, stored, self.module.compute_dtype)

    def restore(self, weight: nn.Parameter | None = None) -> nn.Parameter:
        """Undoes `compress`. It decodes nothing if it is given the `weight` to tie this one to."""
        module, name, kind = self.module, self.attribute, self._kind()
        if weight is None:
            weight = nn.Parameter(self.weight.decode(), not module.is_frozen)  # type: ignore[attr-defined]
        for _, key in module._payload_names.pop(name):
            del module._parameters[key]
        del module._held[name]
        module._parameters[name] = weight
        if not module._held:
            _change_class(module, module._dense_class)
            del module._parameters[MARKER]
            for attribute in CompressedModule.__annotations__:
                vars(module).pop(attribute, None)
            order = kind.weight_names(module)  # Optimisers know parameters by their order.
            for key in sorted(module._parameters, key=lambda key: _place(key, order)):
                module._parameters[key] = module._parameters.pop(key)
        return weight


def _change_class(module: nn.Module, new: Any) -> None:
    """Also renews the module's own methods that it keeps bound, as accelerate has it do."""
    old, module.__class__ = type(module), new
    for key, value in vars(module).items():
        if inspect.ismethod(value) and value.__self__ is module:
            name = value.__name__
            if value.__func__ is getattr(old, name, None) and hasattr(new, name):
                vars(module)[key] = getattr(new, name).__get__(module)


def _place(key: str, weights: Sequence[str]) -> tuple[int, str]:
    """Returns a sort key that puts each weight before its bias, and other parameters last."""
    return next((i for i, name in enumerate(weights) if key.startswith(name)), len(weights)), key


def own_slots(module: nn.Module) -> list[Slot]:
    """Returns the slots of `module` itself, and none of its children's."""
    kind = kind_of(module)
    return [] if kind is None else [Slot(module, name) for name in kind.weight_names(module)]


def weight_slots(model: nn.Module, remove_duplicate: bool = True) -> dict[str, Slot]:
    """Returns every slot of the model, by the name that its weight has when it is dense.

    Without `remove_duplicate`, a module that is used in several places is there under each name.
    """
    modules = model.named_modules(remove_duplicate=remove_duplicate)
    slots = ((name, slot) for name, module in modules for slot in own_slots(module))
    return {f"{name}.{slot.attribute}".lstrip("."): slot for name, slot in slots}


def compressed_slots(model: nn.Module) -> dict[str, Slot]:
    """Returns those of `weight_slots` that are compressed."""
    return {name: slot for name, slot in weight_slots(model).items() if slot.is_compressed}
