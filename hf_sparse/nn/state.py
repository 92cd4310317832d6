"""Finds a compressed weight in a state dict, in the current layout of its format or an earlier."""

from collections.abc import Mapping

import torch

from hf_sparse.errors import CheckpointError
from hf_sparse.formats import LAYOUTS, CompressedTensor, Spec, Stored, upgrade

_CONVERTED = "_hf_sparse_converted"


def checked_payloads(
    replaced: CompressedTensor, given: Mapping[str, torch.Tensor], assigns: bool
) -> dict[str, torch.Tensor]:
    """Returns `given` in the layout of `replaced`, or raises unless it is one whole, sound weight.

    A state dict has no manifest, so the names of the parts tell their version.
    """
    held = Stored.describing(replaced)
    versions = sorted((version for name, version in LAYOUTS if name == held.format), reverse=True)
    possible = [held._replace(version=version) for version in versions]
    stored = max(possible, key=lambda own: len(given.keys() & set(own.parts)))
    if strays := sorted(given.keys() - set(stored.parts)):
        raise CheckpointError(
            f"it has {', '.join(strays)}, but the parts of {held.format} version {stored.version} "
            f"are {', '.join(stored.parts)}"
        )
    stored.check({part: Spec(own.dtype, tuple(own.shape)) for part, own in given.items()})
    if any(own.is_meta for own in given.values()):
        if stored != held:
            raise CheckpointError(f"it is version {stored.version}, and has no values to convert")
        return dict(given)
    payloads = {part: given[part].detach() for part in stored.parts}
    stored.check_structure(payloads)
    if stored == held:
        return dict(given)
    old = stored.holding(payloads)
    converted = upgrade(old).to(old.device).payloads
    return _shared_if_tied(replaced, converted) if assigns else converted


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
