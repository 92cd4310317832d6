"""What `save_pretrained` writes besides the model's own tensors."""

from typing import Any

import torch
from transformers.core_model_loading import WeightConverter, revert_weight_conversion

from hf_sparse.formats import Spec
from hf_sparse.integration.manifest import Dense, Manifest, Stored
from hf_sparse.integration.selection import linear_layers, why_dense
from hf_sparse.nn.layers import CompressedLayer, compressed_layers

# The name of a tensor that no model expects, so that stock Transformers prints it in its report.
NOTICE = "THIS MODEL IS COMPRESSED: import hf_sparse before loading it"


def without_converters(conversions: list[Any]) -> list[Any]:
    """Renamings are safe for payloads, but a converter would split or merge them as weights."""
    return [entry for entry in conversions if not isinstance(entry, WeightConverter)]


def guard_tensors(model: Any) -> dict[str, torch.Tensor]:
    """One element under each compressed weight's name.

    Stock Transformers would fill a missing weight with random numbers, but raises on a wrong shape.
    """
    names = list(compressed_layers(model))
    return {name: torch.zeros(1, dtype=torch.uint8) for name in names + [NOTICE] * bool(names)}


def guard_when_nested(model: Any, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A state_dict hook. A dense model that holds this one saves it without the quantizer."""
    if prefix:
        state_dict.update({prefix + name: guard for name, guard in guard_tensors(model).items()})


def drop_guards(model: Any, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
    """A load_state_dict hook. A real weight under a guard's name stays, and is reported."""
    for name, guard in guard_tensors(model).items():
        if getattr(state_dict.get(prefix + name), "shape", None) == guard.shape:
            del state_dict[prefix + name]


def describe(model: Any) -> Manifest:
    """The manifest of the model as it is now, under the names that its files will use."""
    entries: Manifest = {}
    for name, layer in linear_layers(model).items():
        if isinstance(layer, CompressedLayer):
            stored = layer.compressed
            entries[name] = Stored(stored.format, Spec(stored.dtype, tuple(stored.shape)))
        elif reason := why_dense(layer):
            entries[name] = Dense(reason)
    if without_converters(model._weight_conversions) != model._weight_conversions:
        return entries
    # With no converter, this only renames, and never looks at a value.
    return revert_weight_conversion(model, entries)  # type: ignore[arg-type]
