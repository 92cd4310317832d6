"""Reads the checkpoints in tests/released, which test_released.py describes."""

import hashlib
import json

import torch
from accelerate.utils import align_module_device

from hf_sparse.formats import Stored
from hf_sparse.hosts.transformers.pretrained import open_checkpoint
from hf_sparse.nn.slots import weight_slots
from tests.support.models import RELEASED

HASHES = json.loads((RELEASED / "hashes.json").read_text())
VERSION_1 = [name for name in HASHES if not name.startswith("v")]


def digest(model):
    """Of every weight as a forward pass would get it, offloaded or not."""
    names = {name for name, p in model.named_parameters() if p.is_floating_point()}
    hashed = hashlib.sha256()
    for name in sorted(names | weight_slots(model).keys()):
        owner, _, attribute = name.rpartition(".")
        with align_module_device(module := model.get_submodule(owner)):
            weight = getattr(module, attribute).detach().clone().cpu()
        hashed.update(weight.view(torch.uint8).numpy().tobytes())
    return hashed.hexdigest()


def saved_weights(folder):
    """The compressed weights as the files hold them, unconverted. A tied one comes once."""
    contents = open_checkpoint(str(folder), {}).contents
    stored, manifest = contents.stored, contents.manifest
    return {
        name: entry.holding({part: stored[f"{name}_{part}"].read().clone() for part in entry.parts})
        for name, entry in manifest.items()
        if isinstance(entry, Stored) and f"{name}_{entry.parts[0]}" in stored
    }
