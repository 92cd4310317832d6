"""What `save_pretrained` writes besides the model's own tensors."""

from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, revert_weight_conversion
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from hf_sparse.checkpoint.checksums import make_table
from hf_sparse.checkpoint.manifest import Dense, Manifest
from hf_sparse.checkpoint.names import NOTICE, TABLE
from hf_sparse.formats import Stored
from hf_sparse.hosts.transformers import internals
from hf_sparse.model.dense_reasons import why_dense
from hf_sparse.nn.slots import compressed_slots, weight_slots


def _has_converters(model: PreTrainedModel) -> bool:
    return any(isinstance(entry, WeightConverter) for entry in internals.used_conversions(model))


def guard_tensors(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """A tensor of one element under each compressed weight's name.

    Stock Transformers would fill a missing weight with random numbers, but raises on a wrong shape.
    """
    names = list(compressed_slots(model))
    return {name: torch.zeros(1, dtype=torch.uint8) for name in names + [NOTICE] * bool(names)}


def guard_when_nested(
    model: PreTrainedModel, state_dict: dict[str, Any], prefix: str, metadata: Any
) -> None:
    """This state_dict hook is for a dense model that holds this one, and saves it unaided."""
    if prefix:
        state_dict.update({prefix + name: guard for name, guard in guard_tensors(model).items()})


def drop_guards(
    model: PreTrainedModel, state_dict: dict[str, Any], prefix: str, *rest: Any
) -> None:
    """This load_state_dict hook leaves a real weight under a guard's name, to be reported."""
    state_dict.pop(prefix + TABLE, None)
    for name, guard in guard_tensors(model).items():
        if getattr(state_dict.get(prefix + name), "shape", None) == guard.shape:
            del state_dict[prefix + name]


def describe(model: PreTrainedModel, as_original: bool = True) -> Manifest:
    """The manifest of the model as it is now, under the names that its files will use."""
    entries: Manifest = {}
    for name, slot in weight_slots(model).items():
        if slot.is_compressed:
            entries[name] = Stored.describing(slot.stored)
        elif reason := why_dense(slot):
            entries[name] = Dense(reason)
    if not as_original or _has_converters(model):
        return entries
    # With no converter, this only renames, and never looks at a value.
    return revert_weight_conversion(model, entries)  # type: ignore[arg-type]


def state_to_save(
    model: PreTrainedModel, given: dict[str, Any] | None, manifest: Manifest, as_original: bool
) -> dict[str, Any]:
    """The model's state, or the `given` one, with the guards and the checksums."""
    state = {**(model.state_dict() if given is None else given), **guard_tensors(model)}
    if not internals.has_adapter(model):  # With one, only the adapter is saved.
        state[TABLE] = _checksum_table(model, state, manifest, as_original)
    return state


def _checksum_table(
    model: PreTrainedModel, state: dict[str, Any], manifest: Manifest, as_original: bool
) -> torch.Tensor:
    """Follows the steps of `save_pretrained`, to sum the tensors that it will make of `state`."""
    left_out = (*internals.never_saved(model), TABLE)
    kept = {name: tensor for name, tensor in state.items() if name not in left_out}
    kept = remove_tied_weights_from_state_dict(kept, model)

    def read(name: str) -> torch.Tensor:
        return load_offloaded_parameter(model, name) if kept[name].is_meta else kept[name]

    if not as_original:
        return make_table(kept, read, manifest)
    if _has_converters(model):
        converted = revert_weight_conversion(model, {name: read(name) for name in kept})
        return make_table(converted, converted.__getitem__, manifest)
    names: Any = revert_weight_conversion(model, {name: name for name in kept})  # type: ignore[misc]
    return make_table(names, lambda key: read(names[key]), manifest)
