"""Every use of accelerate's private state, which is how it keeps track of offloaded weights."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import accelerate
import torch
from torch import nn

# It is given a tensor and the offload folder, and returns the same tensor mapped from there.
ToDisk = Callable[[torch.Tensor, str | None], torch.Tensor]


def _hooks(module: nn.Module) -> list[Any]:
    hook = getattr(module, "_hf_hook", None)
    return list(getattr(hook, "hooks", [hook])) if hook else []


def forget_tied_addresses(module: nn.Module) -> None:
    """accelerate knows tied tensors by their addresses, which go to others once they are freed."""
    for hook in _hooks(module):
        (getattr(hook, "tied_params_map", None) or {}).clear()


def replace_offloaded(
    module: nn.Module, old: Iterable[str], new: Mapping[str, torch.Tensor], to_disk: ToDisk
) -> None:
    """Gives accelerate `new` parameters to fetch for each forward pass, in place of the `old`."""
    names = list(old)
    for hook in (hook for hook in _hooks(module) if getattr(hook, "offload", False)):
        try:
            loader, prefix = hook.weights_map.dataset, hook.weights_map.prefix
            in_memory, index, devices = loader.state_dict, loader.index, hook.original_devices
        except AttributeError as error:
            raise RuntimeError(
                f"hf_sparse cannot convert offloaded weights under accelerate "
                f"{accelerate.__version__} ({error}). Upgrade hf_sparse, or convert the checkpoint "
                "with `hf-sparse compress`."
            ) from error
        is_on_disk = prefix + names[0] in index
        for name in names:
            in_memory.pop(prefix + name, None)
            index.pop(prefix + name, None)
            devices.pop(name)
        for name, tensor in new.items():
            own = to_disk(tensor, loader.save_folder) if is_on_disk else tensor
            in_memory[prefix + name], devices[name] = own, own.device
        loader.all_keys = list({**in_memory, **index})
