"""Writes safetensors files that are larger than memory."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from hf_sparse.kernels.on_cpu.heap import note_temporary

_LEAST_SPILLED_BYTES = 1 << 16  # A process can map only so many files.


def spill(tensor: torch.Tensor, folder: Path) -> torch.Tensor:
    """The same values in a nameless file there, whose pages the system can drop at will."""
    tensor = tensor.detach().contiguous()
    if tensor.nbytes < _LEAST_SPILLED_BYTES or os.name != "posix":
        return tensor.clone()
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".spilled-") as file:
        file.write(tensor.view(-1).view(torch.uint8).numpy().data)
        file.flush()
        mapped = torch.from_file(file.name, False, tensor.numel(), dtype=tensor.dtype)
    note_temporary(tensor.nbytes)
    return mapped.view(tensor.shape)


def write_file(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    save_file({name: t.contiguous() for name, t in tensors.items()}, path, {"format": "pt"})


def write_shards(groups: Iterable[Mapping[str, torch.Tensor]], folder: Path, size: int) -> None:
    """Keeps each group in one file, and only one group in memory."""
    shards: list[dict[str, int]] = []
    held: dict[str, torch.Tensor] = {}
    held_bytes = 0

    def flush() -> None:
        write_file(held, folder / f"{len(shards)}.part")
        shards.append({name: tensor.nbytes for name, tensor in held.items()})
        held.clear()

    for group in groups:
        nbytes = sum(tensor.nbytes for tensor in group.values())
        if held and held_bytes + nbytes > size:
            flush()
            held_bytes = 0
        held |= {name: spill(tensor, folder) for name, tensor in group.items()}
        held_bytes += nbytes
        del group  # Before the next is made.
    flush()

    names = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    for i, name in enumerate(names if len(shards) > 1 else [SAFE_WEIGHTS_NAME]):
        (folder / f"{i}.part").rename(folder / name)
    if len(shards) > 1:
        places = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
        total = sum(sum(shard.values()) for shard in shards)
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2))
