"""Why a weight stayed dense, for the report and the manifest."""

import torch

from hf_sparse.bits.views import dtype_name
from hf_sparse.formats import FORMATS
from hf_sparse.nn.slots import Slot

_REASONS = "_hf_sparse_dense_because"


def note_dense(slot: Slot, reason: str | None) -> None:
    """Kept on the module, whose name may change, as when an adapter wraps it. None forgets."""
    reasons = {**vars(slot.module).pop(_REASONS, {}), slot.attribute: reason}
    if reasons := {attribute: why for attribute, why in reasons.items() if why}:
        vars(slot.module)[_REASONS] = reasons


def why_dense(slot: Slot) -> str | None:
    return vars(slot.module).get(_REASONS, {}).get(slot.attribute)


def why_no_gain(dtype: torch.dtype) -> str:
    """The reason for a weight that "auto" tried and could not make smaller."""
    if dtype in FORMATS["huffman"].dtypes:
        return "no format is smaller"
    remedy = "Prune it, or pass dtype=torch.bfloat16 (which rounds)"
    return f"{dtype_name(dtype)} with too few zeros. {remedy}"
