"""The classes that stack their experts' matrices without following Transformers' interface."""

from torch import nn

from hf_sparse.pruning.weights import Weight

# By class, these are the stacks, and whether each holds its matrices as [inputs, outputs].
_STACKS = {
    "AriaGroupedExpertsGemm": {"weight": True},
    "DbrxExpertGLU": {"w1": False, "v1": False, "w2": True},
    "InklingSharedExperts": {"gate_proj": False, "up_proj": False, "down_proj": False},
    "JetMoeParallelExperts": {"weight": False},
    "Llama4TextExperts": {"gate_up_proj": True, "down_proj": True},
    "LongcatFlashExperts": {"gate_up_proj": False, "down_proj": False},
    "Step3p7Experts": {"gate_up_proj": False, "down_proj": False},
}


def stacks_in(module: nn.Module) -> list[Weight]:
    """Returns the module's own stacks, if its class is one of those."""
    stacks = []
    for attribute, is_transposed in _STACKS.get(type(module).__name__, {}).items():
        shape: tuple[int, ...] = getattr(getattr(module, attribute, None), "shape", ())
        # DBRX joins its experts' rows in one matrix.
        count = shape[0] if len(shape) == 3 else getattr(module, "moe_num_experts", 0)
        if shape and count:
            stacks.append(Weight(module, attribute, is_transposed, count, mixture=module))
    return stacks
