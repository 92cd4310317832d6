"""Finds the compressed weight that a state dict's payloads hold, in any format and version.

A state dict has no manifest. In version 1 the names of the parts tell the format, and since then
the stamp at the end of `data` tells the format, the dtype and the shape.
"""

from collections.abc import Mapping

import torch

from hf_sparse.errors import CheckpointError
from hf_sparse.formats import LAYOUTS, CompressedTensor, Spec, Stored

NO_VALUES = "it is on the meta device, and has no values to convert or copy"

Payloads = Mapping[str, torch.Tensor]


def payload_name(weight_name: str, part: str) -> str:
    return f"{weight_name}_{part}"


def identify(given: Payloads, like: Stored, dtype: torch.dtype) -> CompressedTensor | None:
    """Returns the weight that `given` holds, or None if no layout has parts like these.

    It has the shape of `like`, its scaling or none, and its dtype or `dtype`. Raises
    CheckpointError if the parts are those of a layout but their contents are not.
    """
    faults: dict[Stored, CheckpointError] = {}
    for stored in _possible(like, dtype):
        if _mismatch(stored, given):
            continue
        payloads = {part: given[part] for part in stored.parts}
        if any(payload.is_meta for payload in payloads.values()):
            if stored != like:
                raise CheckpointError(NO_VALUES)
            return stored.holding(payloads)
        try:
            stored.check_structure({part: own.detach() for part, own in payloads.items()})
        except CheckpointError as fault:
            faults[stored] = fault
        else:
            return stored.holding(payloads)
    if like in faults or len(faults) == 1:
        raise next(iter(faults.values()))
    if faults:
        raise CheckpointError(f"its data is damaged, or is not that of a matrix of {like.matrix}")
    return None


def why_unidentified(given: Payloads, like: Stored) -> str:
    """Returns what keeps `given` from being the layout that it is nearest to."""
    possible = _possible(like, like.matrix.dtype)
    nearest = min(possible, key=lambda stored: len(given.keys() - set(stored.parts)))
    return str(_mismatch(nearest, given))


def _possible(like: Stored, dtype: torch.dtype) -> list[Stored]:
    """Returns `like` first, and then the other versions of its format."""
    possible = [like]
    layouts = sorted(LAYOUTS, key=lambda layout: (layout[0] != like.format, -layout[1]))
    for format, version in layouts:
        scaled = like._replace(format=format, version=version)
        unscaled = scaled._replace(scaling=None)
        possible += [scaled, unscaled]
        if version > 1:  # Without a stamp, one dtype could pass for another.
            possible.append(unscaled._replace(matrix=Spec(dtype, like.matrix.shape)))
    return list(dict.fromkeys(possible))


def _mismatch(stored: Stored, given: Payloads) -> str | None:
    if strays := sorted(given.keys() - set(stored.parts)):
        return (
            f"it has {', '.join(strays)}, but the parts of {stored.format} version "
            f"{stored.version} are {', '.join(stored.parts)}"
        )
    try:
        stored.check({part: Spec(own.dtype, tuple(own.shape)) for part, own in given.items()})
    except CheckpointError as error:
        return str(error)
    return None
