"""`keep_sparsity`: has training keep the zeros of a model's pruned layers."""

from collections.abc import Callable, Collection
from typing import NamedTuple, TypeVar

from torch import nn

from hf_sparse.errors import warn
from hf_sparse.model.masks import keep
from hf_sparse.model.zeros import LEAST_SPARSITY, is_pruned, is_readable
from hf_sparse.nn.slots import weight_slots

Model = TypeVar("Model", bound=nn.Module)


class AdapterLibrary(NamedTuple):
    """What a host supplies for a library of adapters, such as PEFT."""

    own_modules: Callable[[nn.Module], Collection[nn.Module]]  # Their zeros are not from pruning.
    mask_all: Callable[[nn.Module], None]  # If it raises, it has changed nothing.


_LIBRARIES: set[AdapterLibrary] = set()


def register_adapter_library(library: AdapterLibrary) -> None:
    _LIBRARIES.add(library)


def keep_sparsity(model: Model) -> Model:
    """From now on training keeps the zeros of the model's pruned layers. It returns the model.

    A dense weight has its gradient masked, and its zeros restored after each optimizer step. A
    LoRA adapter, added before or after this call, has its update masked, so that merging it keeps
    the zeros. A layer counts as pruned if at least 4% of its weights are zero, but not all.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"keep_sparsity takes a model, not a {type(model).__name__}.")
    of_adapters = {module for library in _LIBRARIES for module in library.own_modules(model)}
    slots = {n: slot for n, slot in weight_slots(model).items() if slot.module not in of_adapters}
    for name, slot in slots.items():
        if not slot.is_compressed and not is_readable(slot):
            raise ValueError(
                f"{name} is offloaded, sharded or not loaded, so its zeros cannot be read. Load "
                "the whole model, and call keep_sparsity before sharding it."
            )
    for library in _LIBRARIES:
        library.mask_all(model)
    for slot in slots.values():
        keep(slot)
    if not any(map(is_pruned, slots.values())):
        warn(
            f"keep_sparsity found no pruned layer, which is one with at least {LEAST_SPARSITY:.0%} "
            "zeros. Prune the model first, or load one that is pruned."
        )
    return model
