"""Tells Transformers which weights are tied, as they are compressed and restored."""

from collections.abc import Collection, Mapping

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_sparse.checkpoint.payloads import possible_payloads
from hf_sparse.checkpoint.tensors import Lazy, Tensors
from hf_sparse.hosts.transformers import internals
from hf_sparse.model.ties import payload_identity
from hf_sparse.nn.module import payload_name
from hf_sparse.nn.slots import compressed_slots, weight_slots


def submodels(model: nn.Module) -> list[PreTrainedModel]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def untie(model: PreTrainedModel, names: Collection[str]) -> None:
    """Unties these weights for good. Files may hold two where the config says one, as Flan-T5's."""
    for prefix, part in model.named_modules() if names else ():
        if isinstance(part, PreTrainedModel):
            own = {name.removeprefix(f"{prefix}.") for name in names if name.startswith(prefix)}
            ties = part.get_expanded_tied_weights_keys(all_submodels=False)
            internals.set_own_ties(part, {a: b for a, b in ties.items() if a not in own})
            for name in own:
                part.all_tied_weights_keys.pop(name, None)
    for name in names:
        owner, _, attribute = name.rpartition(".")
        parameters = model.get_submodule(owner)._parameters
        if (shared := parameters.get(attribute)) is not None:
            parameters[attribute] = nn.Parameter(shared.data, shared.requires_grad)


def differing_ties(model: PreTrainedModel, tensors: Tensors) -> list[str]:
    """The weights that Transformers unties once it has read both. `tensors` have its names."""
    pairs = model.all_tied_weights_keys.items()
    present = ((a, tensors[a], tensors[b]) for a, b in pairs if a in tensors and b in tensors)
    return [name for name, own, other in present if not _are_equal(own, other)]


def _are_equal(first: Lazy, second: Lazy) -> bool:
    return first is second or (
        first.spec == second.spec and torch.equal(first.read(), second.read())
    )


def tie_payloads(model: PreTrainedModel) -> None:
    """Has Transformers tie the payloads wherever it would have tied a compressed weight."""
    untie_payloads(model)  # A weight may have had other parts before.
    for part in submodels(model):
        slots = compressed_slots(part).items()
        _rename_ties(part, {n: [payload_name(n, p) for p in s.stored.payloads] for n, s in slots})


def untie_payloads(model: PreTrainedModel) -> None:
    """Undoes `tie_payloads`, so that the ties go by the weights' own names again."""
    for part in submodels(model):
        ties = part.all_tied_weights_keys
        if named := possible_payloads({*ties, *ties.values()}):
            slots = weight_slots(part)
            _rename_ties(part, {key: [owner] for key, owner, _ in named if owner in slots})


def restore_weights(model: PreTrainedModel) -> None:
    """Makes the compressed weights dense again, and tied ones one parameter."""
    untie_payloads(model)
    # These are found first, because a payload that has been freed may leave its id to another.
    identities = {slot: payload_identity(slot) for slot in compressed_slots(model).values()}
    restored: dict[int, nn.Parameter] = {}
    for slot in identities:
        restored[identities[slot]] = slot.restore(restored.get(identities[slot]))


def _rename_ties(part: PreTrainedModel, renamed: Mapping[str, list[str]]) -> None:
    def rename(ties: Mapping[str, str]) -> dict[str, str]:
        pairs = ((renamed.get(a, [a]), renamed.get(b, [b])) for a, b in ties.items())
        return {a: b for targets, sources in pairs for a, b in zip(targets, sources, strict=True)}

    if renamed.keys() & part.all_tied_weights_keys.keys():
        if own := rename(part.get_expanded_tied_weights_keys(all_submodels=False)):
            internals.set_own_ties(part, own)
        part.all_tied_weights_keys = rename(part.all_tied_weights_keys)
