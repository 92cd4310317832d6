"""Tied weights, which share one set of payloads once they are compressed."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_sparse.checkpoint.tensors import Tensors
from hf_sparse.nn.module import payload_name
from hf_sparse.nn.slots import Slot, compressed_slots


def submodels(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def tied_groups(model: Any) -> dict[str, tuple[str, ...]]:
    """For each parameter that is, or will be, one tensor under several names: all those names."""
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    groups: dict[str, tuple[str, ...]] = {}
    for linked in (*names.values(), *getattr(model, "all_tied_weights_keys", {}).items()):
        if len(linked) > 1:
            group = tuple(sorted({other for name in linked for other in groups.get(name, [name])}))
            groups |= dict.fromkeys(group, group)
    return groups


def untie(model: Any, names: Collection[str]) -> None:
    """For good. Files may hold two weights where the config says one, as Flan-T5's do."""
    for prefix, part in model.named_modules() if names else ():
        if isinstance(part, PreTrainedModel):
            own = {name.removeprefix(f"{prefix}.") for name in names if name.startswith(prefix)}
            ties = part.get_expanded_tied_weights_keys(all_submodels=False)
            part._tied_weights_keys = {a: b for a, b in ties.items() if a not in own}
            for name in own:
                part.all_tied_weights_keys.pop(name, None)
    for name in names:
        owner, _, attribute = name.rpartition(".")
        parameters = model.get_submodule(owner)._parameters
        if (shared := parameters.get(attribute)) is not None:
            parameters[attribute] = nn.Parameter(shared.data, shared.requires_grad)


def differing_ties(model: Any, tensors: Tensors) -> list[str]:
    """Those that Transformers unties once it has loaded both. `tensors` have the model's names."""
    pairs = model.all_tied_weights_keys.items()
    present = ((a, tensors[a], tensors[b]) for a, b in pairs if a in tensors and b in tensors)
    return [name for name, own, other in present if not torch.equal(own.read(), other.read())]


def tie_payloads(model: Any) -> None:
    """Has Transformers tie the payloads wherever it would have tied a compressed weight."""
    for part in submodels(model):
        slots = compressed_slots(part).items()
        _rename_ties(part, {name: _payload_names(name, slot) for name, slot in slots})


def untie_payloads(model: Any) -> None:
    """Undoes `tie_payloads`: the ties go by the weights' own names again."""
    for part in submodels(model):
        own = compressed_slots(part).items()
        _rename_ties(
            part, {key: [name] for name, slot in own for key in _payload_names(name, slot)}
        )


def restore_weights(model: Any) -> None:
    """Makes the compressed weights dense again, and tied ones one parameter."""
    untie_payloads(model)
    # Found first, because a payload that has been freed may leave its id to another.
    identities = {slot: _identity(slot) for slot in compressed_slots(model).values()}
    restored: dict[int, nn.Parameter] = {}
    for slot in identities:
        restored[identities[slot]] = slot.restore(restored.get(identities[slot]))


def _identity(slot: Slot) -> int:
    return id(next(iter(slot.stored.payloads.values())))


def _payload_names(name: str, slot: Slot) -> list[str]:
    return [payload_name(name, part) for part in slot.stored.payloads]


def _rename_ties(part: Any, renamed: Mapping[str, list[str]]) -> None:
    def rename(ties: Mapping[str, str]) -> dict[str, str]:
        pairs = ((renamed.get(a, [a]), renamed.get(b, [b])) for a, b in ties.items())
        return {a: b for targets, sources in pairs for a, b in zip(targets, sources, strict=True)}

    if renamed.keys() & part.all_tied_weights_keys.keys():
        # The first is what a later `tie_weights()` and saving go by.
        own = rename(part.get_expanded_tied_weights_keys(all_submodels=False))
        part._tied_weights_keys = own or part._tied_weights_keys
        part.all_tied_weights_keys = rename(part.all_tied_weights_keys)
