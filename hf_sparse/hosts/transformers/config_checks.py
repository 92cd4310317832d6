"""Checks that a compressed checkpoint's config describes the model in its files."""

import traceback
from typing import Any

import torch

from hf_sparse.checkpoint.mismatches import check_shape
from hf_sparse.errors import CheckpointError
from hf_sparse.formats import Stored
from hf_sparse.hosts.transformers.key_mapping import block_of, model_names
from hf_sparse.hosts.transformers.nested_models import Contents
from hf_sparse.hosts.transformers.ties import tied_groups


def check_fit(model: Any, contents: Contents, conversions: list[Any]) -> None:
    """Transformers would fill a missing weight at random, and advise that for a misshapen one."""
    if _accepts_mismatches():
        return
    stored, manifest, own = contents.stored, contents.manifest, model.state_dict()
    names = model_names(model, [*stored, *manifest], conversions, own)
    for key, lazy in stored.items():
        if names[key] in own and not isinstance(manifest.get(key), Stored):
            check_shape(key, torch.Size(lazy.spec.shape), own[names[key]].shape)
    if type(model).__name__ not in (model.config.architectures or ()):
        return  # Another class may well have other parts.

    # Arguments may add or drop a pooler or cross-attention, but not a block or a tie.
    present, listed = {names[key] for key in stored}, {names[key] for key in manifest}
    present |= {names[key] for key, entry in manifest.items() if isinstance(entry, Stored)}
    groups, saved_blocks = tied_groups(model), {None, *map(block_of, present)}
    present |= {other for name in present for other in groups.get(name, ())}
    blocks = {None, *map(block_of, own)}
    faults = [f"has no place for {name}" for name in sorted(listed) if block_of(name) not in blocks]
    faults += [
        f"asks for {name}, which the files lack"
        for name, _ in model.named_parameters(remove_duplicate=False)
        if name not in present
        and name not in (model._keys_to_ignore_on_save or ())
        and (name in listed or block_of(name) not in saved_blocks)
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
