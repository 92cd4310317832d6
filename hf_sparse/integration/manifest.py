"""The list of a checkpoint's layers in config.json, which its files are checked against."""

from typing import Any, NamedTuple

import torch

from hf_sparse.bits.views import dtype_name
from hf_sparse.errors import CheckpointError
from hf_sparse.formats import DENSE, FORMATS, Spec

VERSION = 1


class Stored(NamedTuple):
    """A compressed weight. Its shape is [outputs, inputs], for Conv1D too."""

    format: str
    matrix: Spec


class Dense(NamedTuple):
    """A layer's weight that was left as it was."""

    reason: str


# Keyed by the weight's name in the checkpoint's files.
Manifest = dict[str, Stored | Dense]


def manifest_to_json(manifest: Manifest) -> dict[str, Any]:
    weights = {name: _entry_to_json(entry) for name, entry in manifest.items()}
    return {"version": VERSION, "weights": weights}


def manifest_from_json(saved: Any) -> Manifest:
    try:
        _check_version("Its manifest", saved["version"], VERSION)
        return {name: _entry_from_json(name, entry) for name, entry in saved["weights"].items()}
    except (AttributeError, KeyError, TypeError) as error:
        raise CheckpointError(
            f"The hf_sparse manifest in config.json is damaged ({error!r}). "
            "Restore the file, or compress the original model again."
        ) from error


def _entry_to_json(entry: Stored | Dense) -> dict[str, Any]:
    if isinstance(entry, Dense):
        return {"format": DENSE, "reason": entry.reason}
    return {
        "format": entry.format,
        "version": FORMATS[entry.format].version,
        "dtype": dtype_name(entry.matrix.dtype),
        "shape": list(entry.matrix.shape),
    }


def _entry_from_json(name: str, saved: Any) -> Stored | Dense:
    format = saved["format"]
    if format == DENSE:
        return Dense(str(saved["reason"]))
    if format not in FORMATS:
        raise CheckpointError(f"{name} is in the unknown format {format!r}. Upgrade hf_sparse.")
    _check_version(f"The {format} layout of {name}", saved["version"], FORMATS[format].version)
    dtype, shape = getattr(torch, saved["dtype"]), tuple(saved["shape"])
    if not isinstance(dtype, torch.dtype) or [type(size) for size in shape] != [int, int]:
        raise TypeError(f"{name} has no proper dtype and shape")
    return Stored(format, Spec(dtype, shape))


def _check_version(subject: str, found: Any, known: int) -> None:
    if found != known:
        raise CheckpointError(
            f"This checkpoint cannot be read. {subject} has version {found!r}, and this hf_sparse "
            f"reads version {known}. Upgrade hf_sparse."
        )
