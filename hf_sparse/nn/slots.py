"""The weights of a model that can be compressed, and turning their modules to and fro."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from transformers.pytorch_utils import Conv1D

from hf_sparse.formats import CompressedTensor, Stored
from hf_sparse.nn.embedding import CompressedEmbedding
from hf_sparse.nn.experts import CompressedExperts, expert_weights
from hf_sparse.nn.layers import CompressedConv1D, CompressedLinear
from hf_sparse.nn.module import CompressedModule, Kind, joined_class, payload_name

# By exact class: a subclass of Linear may compute something else.
_COMPRESSED_CLASSES: dict[type[nn.Module], type[CompressedModule]] = {
    nn.Linear: CompressedLinear,
    NonDynamicallyQuantizableLinear: CompressedLinear,
    Conv1D: CompressedConv1D,
    nn.Embedding: CompressedEmbedding,
}


class Slot(NamedTuple):
    """A weight of a Linear or Conv1D layer, an embedding or fused experts, compressed or not."""

    module: Any
    attribute: str = "weight"

    @property
    def is_linear(self) -> bool:
        return isinstance(self.module, nn.Linear | Conv1D)

    @property
    def is_embedding(self) -> bool:
        return isinstance(self.module, nn.Embedding)

    @property
    def is_transposed(self) -> bool:
        """Whether the dense weight is [..., inputs, outputs]."""
        return isinstance(self.module, Conv1D) or vars(self.module).get("is_transposed", False)

    @property
    def is_compressed(self) -> bool:
        return self.attribute in vars(self.module).get("_held", ())

    @property
    def is_replaceable(self) -> bool:
        return self.attribute in self.module._parameters and self._compressed_class() is not None

    @property
    def weight(self) -> torch.Tensor:
        return getattr(self.module, self.attribute)

    @property
    def stored(self) -> CompressedTensor:
        return self.module.stored(self.attribute)

    def _compressed_class(self) -> type[CompressedModule] | None:
        own = type(self.module)
        if isinstance(self.module, CompressedModule):
            return own
        if self.is_embedding and self.module.max_norm is not None:  # A lookup rescales its rows.
            return None
        if own in _COMPRESSED_CLASSES or self.is_linear:
            return _COMPRESSED_CLASSES.get(own)
        # An embedding's own forward stays first, and reaches ours through super().
        bases: Any = (own, CompressedEmbedding) if self.is_embedding else (CompressedExperts, own)
        return joined_class(Kind(bases[0], bases[1], f"Compressed{own.__name__}"))

    def compress(self, stored: CompressedTensor, compute_dtype: torch.dtype, matmul: str) -> None:
        """Changes the module in place, so hooks and references to it last."""
        module, name, transposed = self.module, self.attribute, self.is_transposed
        if not isinstance(module, CompressedModule):
            dense_class, module.__class__ = type(module), self._compressed_class()
            module._dense_class, module._held, module._payload_names = dense_class, {}, {}
        dense = module._parameters.pop(name)
        if hasattr(dense, "device_mesh") and isinstance(module, CompressedExperts):
            module.register_parameter(f"{name}_is_sliced", _sign_of_slicing(dense))
        module.transposed, module.matmul, module.compute_dtype = transposed, matmul, compute_dtype
        self._hold(stored)

    def replace(self, stored: CompressedTensor) -> None:
        """Gives a compressed weight other payloads, which may be of another layout."""
        for _, key in self.module._payload_names[self.attribute]:
            del self.module._parameters[key]
        self._hold(stored)

    def _hold(self, stored: CompressedTensor) -> None:
        """A payload that is a parameter already stays that one, so that it can be tied."""
        module, name = self.module, self.attribute
        module._held[name], module._bindings = Stored.describing(stored), {}
        module._payload_names[name] = tuple((p, payload_name(name, p)) for p in stored.payloads)
        for part, key in module._payload_names[name]:
            payload = stored.payloads[part]
            if not isinstance(payload, nn.Parameter):
                payload = nn.Parameter(payload, requires_grad=False)
            module.register_parameter(key, payload)

    def restore(self, weight: nn.Parameter | None = None) -> nn.Parameter:
        """Undoes `compress`. Given a `weight` that is tied to this one, decodes nothing."""
        module, name = self.module, self.attribute
        weight = nn.Parameter(self.weight._decode()) if weight is None else weight  # type: ignore[attr-defined]
        for _, key in module._payload_names.pop(name):
            del module._parameters[key]
        del module._held[name]
        module._parameters[name] = weight
        if not module._held:
            module.__class__ = module._dense_class
            for attribute in CompressedModule.__annotations__:
                vars(module).pop(attribute, None)
            order = [*expert_weights(module), name]  # Optimisers know parameters by their order.
            for key in sorted(module._parameters, key=lambda key: _place(key, order)):
                module._parameters[key] = module._parameters.pop(key)
        return weight


def _sign_of_slicing(weight: Any) -> nn.Parameter:
    """Transformers adds up the ranks' outputs only if it finds a sliced parameter in the module."""
    from torch.distributed.tensor import DTensor, Shard

    mesh, nothing = weight.device_mesh, torch.empty(0, device=weight.device_mesh.device_type)
    placements = [own if own.is_replicate() else Shard(0) for own in weight.placements]
    return nn.Parameter(DTensor.from_local(nothing, mesh, placements), requires_grad=False)


def _place(key: str, weights: list[str]) -> tuple[int, str]:
    """Each weight, and then its bias."""
    return next((i for i, name in enumerate(weights) if key.startswith(name)), len(weights)), key


def own_slots(module: nn.Module) -> list[Slot]:
    if isinstance(module, nn.Linear | Conv1D | nn.Embedding):
        return [Slot(module)]
    return [Slot(module, name) for name in expert_weights(module)]


def weight_slots(model: nn.Module) -> dict[str, Slot]:
    """By the name of the weight."""
    slots = ((name, slot) for name, module in model.named_modules() for slot in own_slots(module))
    return {f"{name}.{slot.attribute}".lstrip("."): slot for name, slot in slots}


def compressed_slots(model: nn.Module) -> dict[str, Slot]:
    return {name: slot for name, slot in weight_slots(model).items() if slot.is_compressed}
