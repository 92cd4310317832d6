"""Why a weight stayed dense, for the report and the manifest."""

from hf_sparse.nn.slots import Slot

_REASONS = "_hf_sparse_dense_because"


def note_dense(slot: Slot, reason: str | None) -> None:
    """Kept on the module, whose name may change, as when an adapter wraps it. None forgets."""
    reasons = {**vars(slot.module).pop(_REASONS, {}), slot.attribute: reason}
    if reasons := {attribute: why for attribute, why in reasons.items() if why}:
        vars(slot.module)[_REASONS] = reasons


def why_dense(slot: Slot) -> str | None:
    return vars(slot.module).get(_REASONS, {}).get(slot.attribute)
