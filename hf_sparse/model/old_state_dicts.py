"""Lets a weight that is too small to compress take its value from an earlier version's payloads.

Version 1 spent fewer bytes on a tiny matrix, so its "auto" compressed some that now stay dense.
"""

import functools
from typing import Any

from torch import nn

from hf_sparse.errors import CheckpointError
from hf_sparse.formats import PARTS, Spec
from hf_sparse.model.dense_reasons import why_dense, why_no_gain
from hf_sparse.nn.module import payload_name, to_dense
from hf_sparse.nn.slots import Slot, weight_slots
from hf_sparse.nn.state import earlier_weight


def accept_old_payloads(model: nn.Module) -> None:
    for slot in weight_slots(model).values():
        if (reason := why_dense(slot)) and reason == why_no_gain(slot.weight.dtype):
            # Payloads do not tell their dtype, and the model may be cast before they come.
            weight = slot.weight.mT if slot.is_transposed else slot.weight
            matrix = Spec(weight.dtype, tuple(weight.shape))
            hook = functools.partial(_decode_payloads, slot.attribute, matrix)
            slot.module.register_load_state_dict_pre_hook(hook)


def _decode_payloads(
    attribute: str,
    matrix: Spec,
    module: nn.Module,
    state_dict: dict[str, Any],
    prefix: str,
    *rest: Any,
) -> None:
    """This load_state_dict hook leaves what is no whole weight for torch to report."""
    name = prefix + attribute
    keys = {part: key for part in PARTS if (key := payload_name(name, part)) in state_dict}
    if not keys or getattr(state_dict.get(name), "ndim", 0) > 1:  # A guard has one axis.
        return
    try:
        old = earlier_weight(matrix, {part: state_dict[key] for part, key in keys.items()})
    except CheckpointError as error:
        raise RuntimeError(f"Cannot load {name}: {error}.") from None
    if old is not None:
        transposed = Slot(module, attribute).is_transposed
        state_dict[name] = to_dense(old.decompress(), old.dtype, transposed)
        for key in keys.values():
            del state_dict[key]
