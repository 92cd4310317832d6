"""Shapes an empty model to receive a compressed checkpoint, after checking that the two agree."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from transformers.core_model_loading import (
    build_glob_alternation,
)

from hf_sparse.checkpoint.checksums import TABLE
from hf_sparse.checkpoint.manifest import Dense, Manifest
from hf_sparse.checkpoint.mismatches import check_shape, untied_error
from hf_sparse.checkpoint.payloads import Found
from hf_sparse.checkpoint.tensors import Tensors
from hf_sparse.errors import REMEDY, CheckpointError
from hf_sparse.formats import PARTS, Stored
from hf_sparse.hosts.transformers.key_mapping import model_names
from hf_sparse.hosts.transformers.save import NOTICE
from hf_sparse.hosts.transformers.ties import tie_payloads, tied_groups, untie
from hf_sparse.model.dense_reasons import note_dense
from hf_sparse.nn.module import payload_name
from hf_sparse.nn.slots import weight_slots


def find_weights(
    model: Any, manifest: Manifest, stored: Tensors, conversions: list[Any]
) -> dict[str, Found]:
    """By the model's names. Tied weights get the same payloads."""
    slots = weight_slots(model)
    own = model.state_dict()
    possible = {payload_name(name, part) for name in slots for part in PARTS}
    known = {*own, *possible}
    in_model = model_names(model, [*stored, *manifest], conversions, known)
    in_files = {in_model[key]: key for key in stored}
    # Tied weights are saved once, so two that each have their own data are not tied.
    held = {name for name, key in in_files.items() if not isinstance(manifest.get(key), Stored)}
    held |= {n for n in slots if any(payload_name(n, part) in in_files for part in PARTS)}
    untie(model, [a for a, b in model.all_tied_weights_keys.items() if {a, b} <= held])

    groups = tied_groups(model)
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
    notices = [key for key in stored if key.endswith(NOTICE)]  # Each compressed part has its own.
    expect_unused(model, [*guards, *notices, TABLE], conversions)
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


def expect_unused(model: Any, keys: Iterable[str], conversions: list[Any]) -> None:
    # Transformers reports an unexpected key under its new name, but without adjusting its prefix.
    reported = model_names(model, keys, conversions, ()).values()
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
