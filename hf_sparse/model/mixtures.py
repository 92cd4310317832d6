"""Finds the parts of a mixture of experts."""

import re

from torch import nn

from hf_sparse.model.host import hosted_parts
from hf_sparse.nn.slots import weight_slots
from hf_sparse.pruning.weights import Weight

_LISTED_EXPERT = re.compile(r"((?:.*\.)?\w*experts)\.(?:expert_)?\d+\.")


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
