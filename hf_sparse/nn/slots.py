"""Finds the weights of a model that can be compressed, and compresses or restores each in place."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from hf_sparse.formats import CompressedTensor
from hf_sparse.nn import unknown
from hf_sparse.nn.arrangement import Arrangement, Shape
from hf_sparse.nn.decoding import DecodingModule, clashing_name
from hf_sparse.nn.functional import DECODE
from hf_sparse.nn.kinds import UnknownKind, kind_of
from hf_sparse.nn.marker import MARKER, make_marker
from hf_sparse.nn.module import CompressedModule


class Slot(NamedTuple):
    """One weight of a module, whether it is compressed or not."""

    module: Any  # It is an `nn.Module` whose class changes in place, which no type can express.
    attribute: str = "weight"

    @property
    def is_linear(self) -> bool:
        return kind_of(self.module).is_linear

    @property
    def is_embedding(self) -> bool:
        return kind_of(self.module).is_embedding

    @property
    def is_unknown(self) -> bool:
        return isinstance(kind_of(self.module), UnknownKind)

    @property
    def is_table(self) -> bool:
        """Returns whether it is an embedding's, or seems to serve as one, as positions do."""
        return unknown.looks_like_a_table(*self) if self.is_unknown else self.is_embedding

    @property
    def is_pruned_by_default(self) -> bool:
        return kind_of(self.module).is_pruned_by_default

    @property
    def is_transposed(self) -> bool:
        """Returns whether the dense weight is [..., inputs, outputs]."""
        return kind_of(self.module).is_transposed(self.module)

    @property
    def is_compressed(self) -> bool:
        return self.attribute in vars(self.module).get("_held", ())

    @property
    def runs_own_forward(self) -> bool:
        """Returns whether the module, once compressed, reads the weight through a lazy tensor."""
        return issubclass(self._compressed_class() or nn.Module, DecodingModule)

    @property
    def is_replaceable(self) -> bool:
        """Returns whether the weight is a dense parameter that `compress` can replace."""
        return self.why_irreplaceable() is None

    def why_irreplaceable(self) -> str | None:
        module, weight = self.module, self.module._parameters.get(self.attribute)
        name = type(module).__name__
        if isinstance(module, nn.RNNBase):
            return f"{name} keeps its weights in one buffer on a GPU"
        if weight is None or self._compressed_class() is None:
            return f"{name} is a custom layer class"
        if not self.runs_own_forward:
            return None
        is_plain = type(weight) is nn.Parameter or hasattr(weight, "device_mesh")
        if not is_plain or weight.layout is not torch.strided or weight.dim() < 2:
            return "it is no plain matrix"
        if isinstance(module, CompressedModule):
            return None
        if is_parametrized(module):  # Removing a parametrization changes the class too.
            return f"{name} has a parametrization"
        clash = clashing_name(module, list(kind_of(module).weight_names(module)))
        return clash and f"{name} has its own `{clash}`, a name that a compressed module needs"

    @property
    def weight(self) -> torch.Tensor:
        return getattr(self.module, self.attribute)

    @property
    def stored(self) -> CompressedTensor:
        return self.module.stored(self.attribute)

    @property
    def route(self) -> str:
        """Returns the name of the route that one token takes, as torch is set now."""
        return DECODE if self.runs_own_forward else self.module.route(self.attribute)

    @property
    def arrangement(self) -> Arrangement:
        if self.is_compressed:
            return self.module.arrangement(self.attribute)
        if self.is_transposed or not self.runs_own_forward:
            return Arrangement(self.is_transposed)
        # A weight that has yet to be loaded will come with the usual strides.
        weight = self.weight
        return (
            Arrangement(shape=tuple(weight.shape))
            if weight.is_meta
            else Arrangement.folding(weight)
        )

    @property
    def held_shape(self) -> Shape:
        """Returns the shape of what a format holds of this weight."""
        return self.arrangement.held_shape(self.weight.shape)

    def _compressed_class(self) -> type[CompressedModule] | None:
        if isinstance(self.module, CompressedModule):
            return type(self.module)
        return kind_of(self.module).compressed_class(self.module)

    def compress(self, stored: CompressedTensor, compute_dtype: torch.dtype, matmul: str) -> None:
        """Replaces the weight with `stored` in place, so that the module's hooks and users last."""
        module, name, arrangement = self.module, self.attribute, self.arrangement
        dense, order = module._parameters[name], tuple(module._parameters)
        if not isinstance(module, CompressedModule):
            dense_class = type(module)
            _change_class(module, self._compressed_class())
            module._dense_class, module._held, module._payload_names = dense_class, {}, {}
            module._dense_order = order
            # The marker takes the weight's place, since models go by their first parameter.
            entries = list(module._parameters.items())
            marker = make_marker(compute_dtype, "cpu", not dense.requires_grad)
            entries.insert(order.index(name), (MARKER, marker))
            module._parameters.clear()
            module._parameters.update(entries)
        kind_of(module).on_compress(module, name, module._parameters.pop(name))
        if not isinstance(module, DecodingModule):
            module.transposed = arrangement.transposed
        module.matmul = matmul
        module.arrange(name, arrangement)
        module.hold(name, stored, compute_dtype)

    def replace(self, stored: CompressedTensor) -> None:
        """Gives a compressed weight other payloads, which may be of another layout."""
        self.module.hold(self.attribute, stored, self.module.dtype_of(self.attribute))

    def restore(self, weight: nn.Parameter | None = None) -> nn.Parameter:
        """Undoes `compress`. It decodes nothing if it is given the `weight` to tie this one to."""
        module, name = self.module, self.attribute
        if weight is None:
            weight = nn.Parameter(self.weight.decode(), not module.is_frozen)  # type: ignore[attr-defined]
        for _, key in module._payload_names.pop(name):
            del module._parameters[key]
        del module._held[name]
        module._parameters[name] = weight
        if not module._held:
            order, own = module._dense_order, {*CompressedModule.__annotations__}
            if isinstance(module, DecodingModule):
                own = own - {"transposed"} | {*DecodingModule.__annotations__}
            _change_class(module, module._dense_class)
            del module._parameters[MARKER]
            for attribute in own:
                vars(module).pop(attribute, None)
            # Optimisers know parameters by their order. An earlier release's pickle lacks it.
            weights = kind_of(module).weight_names(module)
            order = order or sorted(module._parameters, key=lambda key: _place(key, weights))
            for key in dict.fromkeys([*order, *module._parameters]):
                if key in module._parameters:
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
    return [Slot(module, name) for name in kind_of(module).weight_names(module)]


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
