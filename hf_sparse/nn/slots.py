"""Finds the weights of a model that can be compressed, and compresses or restores each in place."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from hf_sparse.formats import CompressedTensor, Stored
from hf_sparse.nn.kinds import LayerKind, kind_of
from hf_sparse.nn.module import CompressedModule, payload_name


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
        if not isinstance(module, CompressedModule):
            dense_class, module.__class__ = type(module), self._compressed_class()
            module._dense_class, module._held, module._payload_names = dense_class, {}, {}
        kind.on_compress(module, name, module._parameters.pop(name))
        module.transposed, module.matmul, module.compute_dtype = transposed, matmul, compute_dtype
        self._hold(stored)

    def replace(self, stored: CompressedTensor) -> None:
        """Gives a compressed weight other payloads, which may be of another layout."""
        for _, key in self.module._payload_names[self.attribute]:
            del self.module._parameters[key]
        self._hold(stored)

    def _hold(self, stored: CompressedTensor) -> None:
        """Registers the payloads. One that is a parameter already is kept, so it can be tied."""
        module, name = self.module, self.attribute
        module._held[name], module._bindings = Stored.describing(stored), {}
        module._payload_names[name] = tuple((p, payload_name(name, p)) for p in stored.payloads)
        for part, key in module._payload_names[name]:
            payload = stored.payloads[part]
            if not isinstance(payload, nn.Parameter):
                payload = nn.Parameter(payload, requires_grad=False)
            module.register_parameter(key, payload)

    def restore(self, weight: nn.Parameter | None = None) -> nn.Parameter:
        """Undoes `compress`. It decodes nothing if it is given the `weight` to tie this one to."""
        module, name, kind = self.module, self.attribute, self._kind()
        weight = nn.Parameter(self.weight._decode()) if weight is None else weight  # type: ignore[attr-defined]
        for _, key in module._payload_names.pop(name):
            del module._parameters[key]
        del module._held[name]
        module._parameters[name] = weight
        if not module._held:
            module.__class__ = module._dense_class
            for attribute in CompressedModule.__annotations__:
                vars(module).pop(attribute, None)
            order = kind.weight_names(module)  # Optimisers know parameters by their order.
            for key in sorted(module._parameters, key=lambda key: _place(key, order)):
                module._parameters[key] = module._parameters.pop(key)
        return weight


def _place(key: str, weights: Sequence[str]) -> tuple[int, str]:
    """Returns a sort key that puts each weight before its bias, and other parameters last."""
    return next((i for i, name in enumerate(weights) if key.startswith(name)), len(weights)), key


def own_slots(module: nn.Module) -> list[Slot]:
    """Returns the slots of `module` itself, and none of its children's."""
    kind = kind_of(module)
    return [] if kind is None else [Slot(module, name) for name in kind.weight_names(module)]


def weight_slots(model: nn.Module) -> dict[str, Slot]:
    """Returns every slot of the model, by the name that its weight has when it is dense."""
    slots = ((name, slot) for name, module in model.named_modules() for slot in own_slots(module))
    return {f"{name}.{slot.attribute}".lstrip("."): slot for name, slot in slots}


def compressed_slots(model: nn.Module) -> dict[str, Slot]:
    """Returns those of `weight_slots` that are compressed."""
    return {name: slot for name, slot in weight_slots(model).items() if slot.is_compressed}
