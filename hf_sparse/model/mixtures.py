"""Finds the parts of a mixture of experts."""

import re

from torch import nn

from hf_sparse.model.host import hosted_parts
from hf_sparse.nn.slots import weight_slots
from hf_sparse.pruning.weights import Weight

_LISTED_EXPERT = re.compile(r"((?:.*\.)?\w*experts)\.(?:expert_)?\d+\.")
_ROUTER_NAME = re.compile(r"(^|_)router(_|$)|^shared_experts?_gate$")


def expert_stacks(model: nn.Module) -> dict[str, Weight]:
    """Returns the weights that hold a matrix for each expert, by name."""
    stacks = {
        prefix + key: stack
        for prefix, part, host in hosted_parts(model)
        for key, stack in host.other_experts(part).items()
    }
    for key, slot in weight_slots(model).items():
        is_layer = slot.is_linear or slot.is_embedding
        if slot.is_pruned_by_default and not is_layer and slot.weight.dim() == 3:
            stacks[key] = Weight(*slot, slot.is_transposed, len(slot.weight), mixture=slot.module)
    return stacks


def list_of_experts(model: nn.Module, weight: str) -> nn.Module | None:
    """Returns the list of experts that the named weight lies in, if there is one."""
    found = _LISTED_EXPERT.match(weight)
    return model.get_submodule(found[1]) if found else None


def routers(model: nn.Module) -> set[nn.Module]:
    """Returns the modules that choose or weigh experts, and all the modules inside those.

    A wrong choice swaps a whole expert, and a router is too small for its zeros to save anything.
    """
    found: set[nn.Module] = set()
    for parent in model.modules():
        children = dict(parent.named_children())
        # Many a layer is called a gate, but only a router has experts beside it.
        has_experts = any("experts" in name for name in children)
        for name, child in children.items():
            is_named = _ROUTER_NAME.search(name) or type(child).__name__.endswith("Router")
            if is_named or (has_experts and name in ("gate", "gating")):
                found.update(child.modules())
    return found
