"""A module's state as its dense twin would list it, whichever weights are compressed."""

from typing import NamedTuple

import torch
from torch import nn

from hf_sparse.checkpoint.names import is_bookkeeping
from hf_sparse.model.ties import payload_identity
from hf_sparse.nn.module import payload_name
from hf_sparse.nn.slots import Slot, own_slots


class Entry(NamedTuple):
    tensor: torch.Tensor  # For a compressed weight, this decodes on use.
    slot: Slot | None  # It is set for a weight of a kind that can be compressed.
    names: list[str]  # The list has every name of this one tensor, in the module's order.


def dense_state(model: nn.Module) -> dict[str, Entry]:
    """Like `state_dict()`, it lists a layer that is used in two places under both names."""
    slots = {
        f"{prefix}.{slot.attribute}".lstrip("."): slot
        for prefix, module in model.named_modules(remove_duplicate=False)
        for slot in own_slots(module)
    }
    owners = {
        key: name
        for name, slot in slots.items()
        if slot.is_compressed
        for key in (name, *(payload_name(name, part) for part in slot.stored.payloads))
    }
    entries: dict[str, Entry] = {}
    names: dict[int, list[str]] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        name = owners.get(key, key)
        if name in entries or is_bookkeeping(key):
            continue
        slot = slots.get(name)
        identity = payload_identity(slots[name]) if key in owners else id(tensor)
        names.setdefault(identity, []).append(name)
        entries[name] = Entry(
            slots[name].weight if key in owners else tensor, slot, names[identity]
        )
    return entries
