"""Lets a weight that was left dense take its value from a state dict's payloads.

Version 1 spent fewer bytes on a tiny matrix, so its "auto" compressed some that now stay dense.
Other values may shrink where these did not, too.
"""

import functools
from typing import Any

from torch import nn

from hf_sparse.errors import CheckpointError
from hf_sparse.formats import PARTS, Spec, Stored
from hf_sparse.formats.table import PLAIN
from hf_sparse.model.dense_reasons import EMBEDDING, HEAD, IGNORED, UNTARGETED, why_dense
from hf_sparse.nn.loading import is_guard
from hf_sparse.nn.slots import Slot, weight_slots
from hf_sparse.nn.state import identify, payload_name

_BY_CHOICE = (EMBEDDING, HEAD, IGNORED, UNTARGETED)  # The same settings never gave these payloads.


def accept_old_payloads(model: nn.Module) -> None:
    for slot in weight_slots(model).values():
        if why_dense(slot) not in (None, *_BY_CHOICE) and slot.is_replaceable:
            # Version 1 does not tell its dtype, and the model may be cast before the payloads come.
            matrix = Spec(slot.weight.dtype, slot.held_shape)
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
    """This load_state_dict hook leaves what is no whole weight for torch to report.

    Pickles name this function, so it cannot move.
    """
    name, slot = prefix + attribute, Slot(module, attribute)
    keys = {part: key for part in PARTS if (key := payload_name(name, part)) in state_dict}
    if not keys or slot.is_compressed or (name in state_dict and not is_guard(state_dict[name])):
        return
    given = {part: state_dict[key] for part, key in keys.items()}
    try:
        found = identify(given, Stored(PLAIN, matrix), slot.weight.dtype)
    except CheckpointError as error:
        raise RuntimeError(f"Cannot load {name}: {error}.") from None
    if found is not None:
        state_dict[name] = slot.arrangement.to_dense(found.decompress(), found.dtype)
        for key in keys.values():
            del state_dict[key]
