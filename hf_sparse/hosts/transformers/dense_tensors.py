"""One of our own checkpoints' tensors, as the dense model's, without loading the model."""

import functools

import torch

from hf_sparse.checkpoint.checksums import TABLE, verify
from hf_sparse.checkpoint.payloads import Found
from hf_sparse.checkpoint.tensors import Lazy, Tensors
from hf_sparse.formats import Stored
from hf_sparse.hosts.transformers.conversions import as_originally_saved
from hf_sparse.hosts.transformers.nested_models import Contents
from hf_sparse.hosts.transformers.outline import Outline
from hf_sparse.hosts.transformers.save import NOTICE
from hf_sparse.hosts.transformers.ties import tied_groups
from hf_sparse.nn.module import payload_name, to_dense
from hf_sparse.nn.slots import weight_slots


def dense_tensors(contents: Contents, outline: Outline) -> Tensors:
    stored, manifest, has_checksums = contents
    tensors = {key: lazy for key, lazy in stored.items() if not key.endswith((NOTICE, TABLE))}
    entries = {k: e for k, e in manifest.items() if isinstance(e, Stored)}
    slots, tied = weight_slots(outline.model), tied_groups(outline.model)
    for key, entry in entries.items():
        tensors.pop(key, None)  # Its guard.
        names = {part: payload_name(key, part) for part in entry.parts}
        parts = {part: tensors.pop(name) for part, name in names.items() if name in tensors}
        if not parts and outline.renamed(key) in tied:
            continue
        found = Found(entry, parts, [])
        found.check_specs(key)
        slot = slots.get(outline.renamed(key))
        transposed = bool(slot and slot.is_transposed)
        read = functools.partial(_decode, key, found, transposed)
        tensors[key] = Lazy(found.dense_spec(transposed), read, format=entry.format)
    if has_checksums:
        verify(stored, manifest)
    return as_originally_saved(tensors, outline, outline.is_converted) if entries else tensors


def _decode(key: str, found: Found, transposed: bool) -> torch.Tensor:
    found.check_structure(key)
    stored = found.read()
    return to_dense(stored.decompress(), stored.dtype, transposed)
