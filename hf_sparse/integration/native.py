"""One of our own checkpoints' tensors, as the dense model's, without loading the model."""

import functools
import re

import torch
from transformers.core_model_loading import revert_weight_conversion

from hf_sparse.errors import CheckpointError
from hf_sparse.formats import LAYOUTS, Spec, Stored
from hf_sparse.integration.checksums import TABLE, verify
from hf_sparse.integration.manifest import Manifest
from hf_sparse.integration.outline import Outline
from hf_sparse.integration.reloading import Found
from hf_sparse.integration.saving import NOTICE
from hf_sparse.integration.tying import tied_groups
from hf_sparse.interop.tensors import REMEDY, Lazy, Tensors
from hf_sparse.nn.module import payload_name, to_dense
from hf_sparse.nn.slots import weight_slots


def dense_tensors(
    stored: Tensors, manifest: Manifest, has_checksums: bool, outline: Outline
) -> Tensors:
    tensors = {key: lazy for key, lazy in stored.items() if key not in (NOTICE, TABLE)}
    entries = {k: e for k, e in manifest.items() if isinstance(e, Stored)}
    slots, tied = weight_slots(outline.model), tied_groups(outline.model)
    for key, entry in entries.items():
        tensors.pop(key, None)  # Its guard.
        names = {part: payload_name(key, part) for part in entry.parts}
        parts = {part: tensors.pop(name) for part, name in names.items() if name in tensors}
        if not parts and outline.renamed(key) in tied:
            continue
        found = Found(entry, parts, [])
        try:
            entry.check({part: lazy.spec for part, lazy in parts.items()})
        except CheckpointError as error:
            raise CheckpointError(
                f"Cannot read {key} from {found.files or 'the files'}: {error}. {REMEDY}"
            ) from None
        slot = slots.get(outline.renamed(key))
        transposed, (*leading, rows, cols) = bool(slot and slot.is_transposed), entry.matrix.shape
        shape = (*leading, cols, rows) if transposed else entry.matrix.shape
        read = functools.partial(_decode, key, found, transposed)
        tensors[key] = Lazy(Spec(entry.matrix.dtype, shape), read, format=entry.format)
    if has_checksums:
        verify(stored, manifest)
    return _as_originally_saved(tensors, outline) if entries else tensors


def _decode(key: str, found: Found, transposed: bool) -> torch.Tensor:
    found.check_structure(key)
    stored = found.read()
    return to_dense(stored.decompress(), stored.dtype, transposed)


def _as_originally_saved(tensors: Tensors, outline: Outline) -> Tensors:
    """Splits what Transformers fused when it loaded the original, and the other way round."""
    blocks: dict[str, Tensors] = {}
    for key in [key for key in tensors if outline.is_converted(key)]:
        block = re.sub(r"(\.\d+)\..*", r"\1", key)
        blocks.setdefault(block, {})[outline.renamed(key)] = tensors.pop(key)

    latest: dict[str, dict[str, torch.Tensor]] = {}  # Readers go through a block at a time.

    def read(block: str, key: str) -> torch.Tensor:
        if block not in latest:
            latest.clear()
            own = {name: lazy.read() for name, lazy in blocks[block].items()}
            latest[block] = revert_weight_conversion(outline.model, own)
        return latest[block][key].clone(memory_format=torch.contiguous_format)

    for block, own in blocks.items():
        empty = {
            n: torch.empty(t.spec.shape, dtype=t.spec.dtype, device="meta") for n, t in own.items()
        }
        formats = [lazy.format for lazy in own.values() if lazy.format]
        format = min(formats, key=lambda name: LAYOUTS[name].keeps_negative_zero, default=None)
        for key, tensor in revert_weight_conversion(outline.model, empty).items():
            spec = Spec(tensor.dtype, tuple(tensor.shape))
            tensors[key] = Lazy(spec, functools.partial(read, block, key), format=format)
    return tensors
