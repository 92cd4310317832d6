"""Splits what Transformers fuses when it loads a model, and fuses what it splits."""

import functools
from collections.abc import Callable

import torch
from transformers.core_model_loading import revert_weight_conversion

from hf_sparse.checkpoint.tensors import Lazy, Tensors
from hf_sparse.formats import CURRENT, Spec
from hf_sparse.hosts.transformers.key_mapping import block_of
from hf_sparse.hosts.transformers.outline import Outline


def as_originally_saved(
    tensors: Tensors, outline: Outline, is_converted: Callable[[str], bool]
) -> Tensors:
    converted, tensors = list(filter(is_converted, tensors)), dict(tensors)
    blocks: dict[str, Tensors] = {}
    for key in converted:
        block = block_of(key) or key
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
        format = min(formats, key=lambda name: CURRENT[name].keeps_negative_zero, default=None)
        for key, tensor in revert_weight_conversion(outline.model, empty).items():
            spec = Spec(tensor.dtype, tuple(tensor.shape))
            tensors[key] = Lazy(spec, functools.partial(read, block, key), format=format)
    return tensors


def saved_tensors(tensors: Tensors, outline: Outline) -> Tensors:
    """With the names and shapes that `save_pretrained` gives the dense model's."""
    tensors = as_originally_saved(tensors, outline, outline.is_only_in_the_model)
    return {name: lazy for key, lazy in tensors.items() if (name := outline.saved_name(key))}
