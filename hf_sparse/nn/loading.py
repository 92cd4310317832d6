"""What `load_state_dict` does to a compressed module."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hf_sparse.errors import CheckpointError
from hf_sparse.formats import PARTS
from hf_sparse.nn.marker import MARKER, settle_marker
from hf_sparse.nn.state import checked_payloads, payload_name


def load_module(
    module: Any,
    load_as_torch: Callable[..., None],
    state_dict: dict[str, Any],
    prefix: str,
    metadata: Any,
    *rest: Any,
) -> None:
    """Loads each weight whole or not at all, since a mix of payloads decodes to neither."""
    # All are checked before any is changed. torch hands each module its own copy of the dict.
    assigns = metadata.get("assign_to_params_buffers", False)
    found = {name: _payloads_in(module, state_dict, prefix, name, assigns) for name in module._held}
    for name, payloads in found.items():
        if payloads:
            _make_room(module, name, payloads, assigns)
            for key in _keys_in(module, state_dict, prefix, name).values():
                del state_dict[key]
            state_dict |= {prefix + payload_name(name, p): t for p, t in payloads.items()}
    module._bindings = {}
    # torch gets a copy of the marker, since it would freeze one that it assigns.
    marker = module._parameters[MARKER]
    state_dict[prefix + MARKER] = copy.deepcopy(marker)
    load_as_torch(state_dict, prefix, metadata, *rest)
    module._parameters[MARKER] = marker
    settle_marker(module)


def _keys_in(module: Any, state_dict: dict[str, Any], prefix: str, name: str) -> dict[str, str]:
    """Returns the state dict's key for each part of this weight, in whichever layout."""
    others = {*module._parameters, *module._buffers} - {*dict(module._payload_names[name]).values()}
    keys = ((part, payload_name(name, part)) for part in PARTS)
    return {p: prefix + key for p, key in keys if prefix + key in state_dict and key not in others}


def _payloads_in(
    module: Any, state_dict: dict[str, Any], prefix: str, name: str, assigns: bool
) -> dict[str, Any]:
    """Returns the state dict's payloads for this weight, if any, in the current layout."""
    if getattr(state_dict.get(prefix + name), "ndim", 0) > 1:
        raise RuntimeError(
            f"The state dict has {prefix}{name} dense, but here it is compressed. Call "
            "model.dequantize() first."
        )
    given = {p: state_dict[key] for p, key in _keys_in(module, state_dict, prefix, name).items()}
    try:
        return given and checked_payloads(module.stored(name), given, assigns)
    except CheckpointError as error:
        raise RuntimeError(
            f"Cannot load {prefix}{name}: {error}. Load a state dict of the same formats."
        ) from None


def _make_room(module: Any, name: str, given: dict[str, torch.Tensor], assigns: bool) -> None:
    for part, payload in module.stored(name).payloads.items():
        if assigns:  # A tied module that the state dict leaves out must keep the old one whole.
            room = nn.Parameter(torch.empty_like(given[part], device="meta"), False)
            module._parameters[payload_name(name, part)] = room
        elif payload.shape != given[part].shape:  # Its size depends on the values.
            payload.data = payload.new_empty(given[part].shape)
