"""Shapes an empty model to receive a compressed checkpoint, after checking that the two agree."""

import copy
import re
from collections.abc import Iterable
from typing import Any

import torch
from transformers.core_model_loading import (
    build_glob_alternation,
    dot_natural_key,
    rename_source_key,
)

from hf_sparse.errors import CheckpointError
from hf_sparse.formats import FORMATS, CompressedTensor, Spec
from hf_sparse.integration.compressing import check_shape
from hf_sparse.integration.files import read_specs
from hf_sparse.integration.manifest import Dense, Manifest, Stored
from hf_sparse.integration.saving import NOTICE, without_converters
from hf_sparse.integration.selection import linear_layers, note_dense, shared_weights
from hf_sparse.nn.layers import compress_layer, is_replaceable, is_transposed, payload_name

_REMEDY = "Copy or download the checkpoint again, or compress the original model again."
_PARTS = sorted({part for format in FORMATS.values() for part in format.parts})


def prepare_for_checkpoint(
    model: Any, manifest: Manifest, files: list[str], conversions: list[Any], matmul: str
) -> None:
    """Gives each compressed layer meta payloads of the shapes that the files hold."""
    specs = read_specs(files)
    layers, shared = linear_layers(model), shared_weights(model)
    renamings = without_converters(conversions)
    possible = {payload_name(name, part) for name in layers for part in _PARTS}
    known = dict.fromkeys([*model.state_dict(), *possible], True)
    in_model = _model_names(model, [*specs, *manifest], renamings, known)
    found = {in_model[key]: spec for key, spec in specs.items()}

    for key, entry in manifest.items():
        name = in_model[key]
        if isinstance(entry, Dense):
            if name in layers:
                note_dense(layers[name], entry.reason)
        elif name in known:  # Otherwise it belongs to a head that this class does not have.
            if name not in layers or name in shared or not is_replaceable(layers[name]):
                raise CheckpointError(
                    f"{key} is compressed, but in {type(model).__name__} it is tied to another "
                    "weight or is no plain Linear layer. Load it with the class that saved it."
                )
            _prepare_layer(model, name, layers[name], entry, found, matmul)

    if strays := sorted(possible.intersection(found).difference(model.state_dict())):
        raise CheckpointError(
            f"The files hold {strays[0]}, which config.json's manifest does not list. {_REMEDY}"
        )
    # Transformers reports an unexpected key under its new name, but without adjusting its prefix.
    guards = [key for key, entry in manifest.items() if isinstance(entry, Stored)]
    reported = _model_names(model, guards, renamings, {}).values()
    model._keys_to_ignore_on_load_unexpected = {
        *(model._keys_to_ignore_on_load_unexpected or ()),
        *(f"^{re.escape(name)}$" for name in reported),
        re.escape(NOTICE),
    }


def planned_dtype(model: Any, name: str, default: torch.dtype) -> torch.dtype:
    """The dtype that a dense load gives this weight: some stay float32, whatever is asked."""
    if plan := model._get_dtype_plan(model.config.dtype):
        pattern, globs, _ = build_glob_alternation(list(plan))
        if match := pattern.search(name):
            return plan[globs[str(match.lastgroup)]]
    return default


def _model_names(
    model: Any, keys: Iterable[str], renamings: list[Any], known: dict[str, bool]
) -> dict[str, str]:
    """The name that Transformers will give each key of the checkpoint."""
    renamings = copy.deepcopy(renamings)  # They remember being used.
    names = {}
    for key in sorted(set(keys), key=dot_natural_key):
        names[key] = rename_source_key(key, renamings, [], model.base_model_prefix, known)[0]
        if names[key] not in known and key in known:
            names[key] = key
    return names


def _prepare_layer(
    model: Any, name: str, layer: Any, entry: Stored, found: dict[str, Spec], matmul: str
) -> None:
    shape = torch.Size(entry.matrix.shape)
    check_shape(name, shape[::-1] if is_transposed(layer) else shape, layer.weight.shape)
    format = FORMATS[entry.format]
    names = {part: payload_name(name, part) for part in format.parts}
    stored = {part: found[key] for part, key in names.items() if key in found}
    try:
        format.check_stored(entry.matrix, stored)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot load {name}: {error}. {_REMEDY}") from None
    payloads = {
        part: torch.empty(spec.shape, dtype=spec.dtype, device="meta")
        for part, spec in stored.items()
    }
    empty = CompressedTensor(entry.format, shape, entry.matrix.dtype, payloads)
    compress_layer(layer, empty, planned_dtype(model, name, layer.weight.dtype), matmul)
