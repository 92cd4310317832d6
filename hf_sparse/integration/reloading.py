"""Shapes an empty model to receive a compressed checkpoint, after checking that the two agree."""

import copy
import re
import traceback
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from transformers.core_model_loading import (
    build_glob_alternation,
    dot_natural_key,
    rename_source_key,
)

from hf_sparse.errors import REMEDY, CheckpointError
from hf_sparse.formats import LAYOUTS, SCALING_PARTS, Stored
from hf_sparse.integration.checksums import TABLE
from hf_sparse.integration.found import Found
from hf_sparse.integration.manifest import Dense, Manifest
from hf_sparse.integration.mismatches import check_shape, may_be_missing, untied_error
from hf_sparse.integration.nesting import Contents
from hf_sparse.integration.notes import note_dense
from hf_sparse.integration.saving import NOTICE, without_converters
from hf_sparse.integration.tying import tie_payloads, tied_groups
from hf_sparse.interop.tensors import Tensors
from hf_sparse.nn.module import payload_name
from hf_sparse.nn.slots import weight_slots

_PARTS = sorted({*SCALING_PARTS, *(part for format in LAYOUTS.values() for part in format.parts)})


def find_weights(
    model: Any, manifest: Manifest, stored: Tensors, conversions: list[Any]
) -> dict[str, Found]:
    """By the model's names. Tied weights get the same payloads."""
    slots, groups = weight_slots(model), tied_groups(model)
    renamings, own = without_converters(conversions), model.state_dict()
    possible = {payload_name(name, part) for name in slots for part in _PARTS}
    known = dict.fromkeys([*own, *possible], True)
    in_model = _model_names(model, [*stored, *manifest], renamings, known)
    in_files = {in_model[key]: key for key in stored}

    found: dict[str, Found] = {}
    for key, entry in manifest.items():
        name = in_model[key]
        if isinstance(entry, Dense):
            if name in slots:
                note_dense(slots[name], entry.reason)
        elif name in known and name not in found:  # Else it is of a head that this class lacks.
            group = groups.get(name, (name,))
            is_all = all(n in slots and slots[n].is_replaceable for n in group)
            dense_twins = (n for n in group if n in in_files and in_files[n] not in manifest)
            if not is_all or any(dense_twins):
                raise CheckpointError(
                    f"{key} is compressed, but in {type(model).__name__} it is tied to a dense "
                    "weight or is no plain layer. Load it with the class that saved it."
                )
            copies = [_payloads_of(n, entry, stored, in_files) for n in group]
            weight = _only_copy(group, copies, stored[key].file if key in stored else "config.json")
            shape = weight.dense_spec(slots[name].is_transposed).shape
            check_shape(name, torch.Size(shape), slots[name].weight.shape)
            weight.check_specs(name)
            found |= dict.fromkeys(group, weight)

    listed = {payload_name(name, part) for name, weight in found.items() for part in weight.parts}
    if strays := sorted(possible.intersection(in_files) - listed - own.keys()):
        raise CheckpointError(
            f"{stored[in_files[strays[0]]].file} holds {strays[0]}, which config.json's manifest "
            f"does not list. {REMEDY}"
        )
    guards = [key for key, entry in manifest.items() if isinstance(entry, Stored)]
    expect_unused(model, [*guards, NOTICE, TABLE], conversions)
    return found


def _payloads_of(name: str, entry: Stored, stored: Tensors, in_files: Mapping[str, str]) -> Found:
    names = {part: payload_name(name, part) for part in entry.parts}
    keys = {part: in_files[own] for part, own in names.items() if own in in_files}
    return Found(entry, {part: stored[key] for part, key in keys.items()}, [*keys.values()])


def _only_copy(group: tuple[str, ...], copies: list[Found], file: str) -> Found:
    """Of weights that the model ties."""
    present = [found for found in copies if found.parts]
    if not present:
        raise CheckpointError(
            f"{file} has no payloads for {group[0]}. If it was tied to another weight when it "
            f"was saved, load it with that class and config. If not, get the checkpoint again."
        )
    first, *others = present
    for other in others:
        if other.parts.keys() != first.parts.keys() or not all(
            torch.equal(lazy.read(), other.parts[part].read()) for part, lazy in first.parts.items()
        ):
            raise untied_error(group)
    return first


def check_fit(model: Any, contents: Contents, conversions: list[Any]) -> None:
    """Transformers would fill a missing weight at random, and advise that for a misshapen one."""
    if _accepts_mismatches():
        return
    stored, manifest, is_whole = contents
    own = model.state_dict()
    names = _model_names(model, stored, without_converters(conversions), dict.fromkeys(own, True))
    compressed = {key for key in stored if isinstance(manifest.get(key), Stored)}
    for key, name in names.items():
        if name in own and key not in compressed:
            check_shape(key, torch.Size(stored[key].spec.shape), own[name].shape)
    if not is_whole or type(model).__name__ not in (model.config.architectures or ()):
        return  # Another class may well have another head.

    groups, present = tied_groups(model), set(names.values())
    # Outside the blocks, an argument such as add_pooling_layer may leave a layer out.
    in_blocks = sorted(key for key in compressed if re.search(r"\.\d+\.", key))
    faults = [f"has no place for {key}" for key in in_blocks if names[key] not in own]
    faults += [
        f"asks for {name}, which the files lack"
        for name, _ in model.named_parameters(remove_duplicate=False)
        if present.isdisjoint(groups.get(name, (name,))) and not may_be_missing(model, name)
    ]
    if faults:
        raise CheckpointError(
            f"config.json {faults[0]}. Use the config that belongs to these weights. To drop "
            "layers, or add random ones, on purpose, pass ignore_mismatched_sizes=True."
        )


def _accepts_mismatches() -> bool:
    """`from_pretrained` does not show this argument to a quantizer."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    loading = (frame for frame in frames if frame.f_code.co_name == "from_pretrained")
    return any(frame.f_locals.get("ignore_mismatched_sizes") for frame in loading)


def expect_unused(model: Any, keys: Iterable[str], conversions: list[Any]) -> None:
    # Transformers reports an unexpected key under its new name, but without adjusting its prefix.
    reported = _model_names(model, keys, without_converters(conversions), {}).values()
    model._keys_to_ignore_on_load_unexpected = {
        *(model._keys_to_ignore_on_load_unexpected or ()),
        *(f"^{re.escape(name)}$" for name in reported),
    }


def make_room(model: Any, found: Mapping[str, Found], matmul: str) -> None:
    """Gives each compressed module meta payloads of the shapes that the files hold."""
    slots = weight_slots(model)
    for name, (entry, parts, _) in found.items():
        specs = {part: lazy.spec for part, lazy in parts.items()}
        payloads = {p: torch.empty(s.shape, dtype=s.dtype, device="meta") for p, s in specs.items()}
        dtype = planned_dtype(model, name, slots[name].weight.dtype)
        slots[name].compress(entry.holding(payloads), dtype, matmul)
    tie_payloads(model)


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
