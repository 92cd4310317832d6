"""Finds a compressed weight in a state dict, in the current layout of its format or an earlier.

A state dict has no manifest, so the names of a weight's parts tell its layout. "auto" chooses by
size, and sizes differ between versions. So a weight of an earlier version may be in another format
than the one that the same settings give today, and is converted to that too.
"""

import contextlib
from collections.abc import Mapping

import torch

from hf_sparse.errors import CheckpointError, FormatError
from hf_sparse.formats import DENSE, LAYOUTS, CompressedTensor, Spec, Stored, upgrade

_CONVERTED = "_hf_sparse_converted"

Payloads = Mapping[str, torch.Tensor]


def payload_name(weight_name: str, part: str) -> str:
    return f"{weight_name}_{part}"


def checked_payloads(
    replaced: CompressedTensor, given: Payloads, assigns: bool
) -> dict[str, torch.Tensor]:
    """Returns `given` in the layout of `replaced`. Raises unless it is one whole, sound weight."""
    held = Stored.describing(replaced)
    stored = _earlier_layout(held, given) or _nearest_layout(held, given)
    if strays := sorted(given.keys() - set(stored.parts)):
        raise CheckpointError(
            f"it has {', '.join(strays)}, but the parts of {held.format} version {stored.version} "
            f"are {', '.join(stored.parts)}"
        )
    stored.check(_specs(given))
    if stored == held:
        if not any(own.is_meta for own in given.values()):
            stored.check_structure({part: own.detach() for part, own in given.items()})
        return dict(given)
    if not held.is_current:
        raise CheckpointError(
            f"this model was pickled with {held.format} version {held.version}, and takes no other "
            "until it is saved with save_pretrained() and loaded"
        )
    old = _checked_weight(stored, given)
    try:
        converted = upgrade(old, held.format).to(old.device).payloads
    except FormatError:
        raise CheckpointError(f"it is {old.format}, and does not fit {held.format}") from None
    return _shared_if_tied(replaced, converted) if assigns else converted


def earlier_weight(matrix: Spec, given: Payloads) -> CompressedTensor | None:
    """The weight of this dtype and shape that `given` holds, if it is in an earlier layout."""
    stored = _earlier_layout(Stored(DENSE, matrix), given)
    return None if stored is None else _checked_weight(stored, given)


def _specs(given: Payloads) -> dict[str, Spec]:
    return {part: Spec(own.dtype, tuple(own.shape)) for part, own in given.items()}


def _earlier_layout(held: Stored, given: Payloads) -> Stored | None:
    """The one, of any format, whose parts have exactly these names, dtypes and shapes."""
    for format, version in LAYOUTS:
        stored = held._replace(format=format, version=version)
        if not stored.is_current and given.keys() == set(stored.parts):
            with contextlib.suppress(CheckpointError):
                stored.check(_specs(given))
                return stored
    return None


def _nearest_layout(held: Stored, given: Payloads) -> Stored:
    """The version of the held format that has most of these parts. On a tie, the latest."""
    versions = sorted((version for name, version in LAYOUTS if name == held.format), reverse=True)
    possible = [held._replace(version=version) for version in versions]
    return max(possible, key=lambda own: len(given.keys() & set(own.parts)))


def _checked_weight(stored: Stored, given: Payloads) -> CompressedTensor:
    if any(own.is_meta for own in given.values()):
        raise CheckpointError(f"it is version {stored.version}, and has no values to convert")
    payloads = {part: given[part].detach() for part in stored.parts}
    stored.check_structure(payloads)
    return stored.holding(payloads)


def _shared_if_tied(
    replaced: CompressedTensor, converted: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """A state dict lists a tied weight under each name, and one converted copy must serve them all.

    The copy waits on the parameter that it replaces, which lasts only while another module has it.
    """
    notes = vars(replaced.ordered_payloads()[0])
    earlier = notes.get(_CONVERTED)
    if earlier and all(
        earlier[part].device == own.device and torch.equal(earlier[part], own)
        for part, own in converted.items()
    ):
        return earlier
    notes[_CONVERTED] = converted
    return converted
