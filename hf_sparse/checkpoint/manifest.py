"""The list of a checkpoint's weights, which its files are checked against."""

import math
from typing import Any, NamedTuple

import torch

from hf_sparse import limits
from hf_sparse.bits.views import dtype_name
from hf_sparse.errors import CheckpointError
from hf_sparse.formats import (
    CODE_DTYPES,
    DENSE,
    LAYOUTS,
    SCALE_DTYPES,
    Scaling,
    Spec,
    Stored,
)
from hf_sparse.nn.arrangement import folded_shape

# The versions say whose names and shapes the weights have: a saved model's, or the source files'.
OF_A_MODEL, OF_FILES = 1, 2

_KEYS = {"format", "version", "dtype", "shape", "scaling", "codes", "block", "zero_point"}
_DENSE_SHAPE = "dense_shape"


class Dense(NamedTuple):
    """A layer's weight that was left as it was."""

    reason: str


class Folded(Stored):
    """The entry of a weight that the model holds with other axes, as a convolution does."""

    dense_shape: tuple[int, ...]

    @classmethod
    def of(cls, entry: Stored, dense_shape: tuple[int, ...]) -> "Folded":
        folded = cls(*entry)
        folded.dense_shape = dense_shape
        return folded


# Its keys are the weights' names in the checkpoint's files.
Manifest = dict[str, Stored | Dense]


def manifest_to_json(manifest: Manifest, version: int = OF_A_MODEL) -> dict[str, Any]:
    weights = {name: entry_to_json(entry) for name, entry in manifest.items()}
    return {"version": version, "weights": weights}


def manifest_from_json(saved: Any, file: str = "config.json") -> Manifest:
    try:
        _check_version(f"The manifest in {file}", saved["version"], [OF_A_MODEL, OF_FILES])
        limits.check_limit(f"Weights in {file}", len(saved["weights"]), limits.TENSORS)
        return {
            name: _entry_from_json(name, entry, file) for name, entry in saved["weights"].items()
        }
    except (AttributeError, KeyError, TypeError) as error:
        raise CheckpointError(
            f"The hf_sparse manifest in {file} is damaged ({error!r}). "
            "Restore the file, or compress the original model again."
        ) from error


def entry_to_json(entry: Stored | Dense) -> dict[str, Any]:
    if isinstance(entry, Dense):
        return {"format": DENSE, "reason": entry.reason}
    saved = {
        "format": entry.format,
        "version": entry.version,
        "dtype": dtype_name(entry.matrix.dtype),
        "shape": list(entry.matrix.shape),
    }
    if isinstance(entry, Folded):
        saved[_DENSE_SHAPE] = list(entry.dense_shape)
    if entry.scaling is not None:
        codes, block, has_zero_point = entry.scaling
        scaling = {"codes": dtype_name(codes), "block": list(block), "zero_point": has_zero_point}
        saved["scaling"] = scaling
    return saved


def _entry_from_json(name: str, saved: Any, file: str) -> Stored | Dense:
    format = saved["format"]
    if format == DENSE:
        return Dense(str(saved["reason"]))
    if not (versions := sorted(version for own, version in LAYOUTS if own == format)):
        raise CheckpointError(
            f"{name} has the unknown format {format!r} in {file}. Upgrade hf_sparse."
        )
    version = saved["version"]
    _check_version(f"The {format} layout of {name} in {file}", version, versions)
    if unknown := sorted({*saved, *saved.get("scaling", ())} - {*_KEYS, _DENSE_SHAPE}):
        raise CheckpointError(
            f"{name} has the unknown key {unknown[0]!r} in {file}. Upgrade hf_sparse, or "
            "restore the file."
        )
    dtype, shape = getattr(torch, saved["dtype"]), tuple(saved["shape"])
    if not isinstance(dtype, torch.dtype) or [*map(type, shape)] not in ([int] * 2, [int] * 3):
        raise TypeError(f"{name} has no proper dtype and shape")
    if min(shape) < 0:
        raise TypeError(f"{name} has a negative size")
    weights = math.prod(max(1, size) for size in shape)
    limits.check_limit(f"Weights in {name} of {file}", weights, limits.WEIGHTS_IN_A_TENSOR)
    if _DENSE_SHAPE in saved:
        dense = tuple(saved[_DENSE_SHAPE])
        is_sound = all(type(size) is int and size >= 0 for size in dense) and "scaling" not in saved
        if not is_sound or len(dense) < 3 or folded_shape(dense) != shape:
            raise TypeError(f"{name} has no proper {_DENSE_SHAPE}")
        return Folded.of(Stored(format, Spec(dtype, shape), None, version), dense)
    if "scaling" not in saved:
        return Stored(format, Spec(dtype, shape), None, version)
    codes, block = getattr(torch, saved["scaling"]["codes"]), tuple(saved["scaling"]["block"])
    is_block = (
        [type(size) for size in block] == [int, int] and min(block) > 0 and max(block) <= weights
    )
    if codes not in CODE_DTYPES or dtype not in SCALE_DTYPES or not is_block or len(shape) != 2:
        raise TypeError(f"{name} has no proper scaling")
    scaling = Scaling(codes, block, bool(saved["scaling"]["zero_point"]))
    return Stored(format, Spec(dtype, shape), scaling, version)


def _check_version(subject: str, found: Any, known: list[int]) -> None:
    if type(found) is not int or found not in known:
        raise CheckpointError(
            f"{subject} has version {found!r}, and this hf_sparse "
            f"reads version {' or '.join(map(str, known))}. Upgrade hf_sparse."
        )
