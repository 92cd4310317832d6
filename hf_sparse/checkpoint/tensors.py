"""Tensors that are read only when they are needed, from safetensors files."""

import contextlib
import dataclasses
import errno
import functools
import json
import math
import mmap
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.modeling_utils import str_to_torch_dtype

from hf_sparse import limits
from hf_sparse.errors import REMEDY, CheckpointError
from hf_sparse.formats import Quantized, Spec

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on.


@dataclasses.dataclass(frozen=True)
class Lazy:
    """A dense tensor. One that is stored as 8-bit codes can also be read as those."""

    spec: Spec
    read: Callable[[], torch.Tensor]
    read_quantized: Callable[[], Quantized] | None = None
    format: str | None = None  # None if it is stored as it is.
    stored_nbytes: int | None = None
    file: str = "the checkpoint"


Tensors = dict[str, Lazy]


def open_tensors(files: Iterable[str]) -> Tensors:
    """Reads only the files' headers. Tensors are views of the files, and take no memory."""
    tensors: Tensors = {}
    for file in files:
        own = _open_file(file)
        if twice := sorted(own.keys() & tensors.keys()):
            raise CheckpointError(
                f"{twice[0]} is in {file} and in another file. Keep one checkpoint in a folder."
            )
        tensors |= own
        limits.check_limit(f"Tensors up to {file}", len(tensors), limits.TENSORS)
    return tensors


def _open_file(file: str) -> Tensors:
    header: dict[str, Any] = {}
    try:
        size = Path(file).stat().st_size
        start, header = _read_header(file, size)
        with safe_open(file, "numpy"):  # It checks that the tensors fill the file exactly.
            pass
        specs = {
            name: Spec(str_to_torch_dtype[entry["dtype"]], tuple(entry["shape"]))
            for name, entry in header.items()
        }
    except (OSError, LookupError, TypeError, ValueError, RecursionError, SafetensorError) as error:
        if isinstance(error, CheckpointError):
            raise
        lost = _first_cut(header, size - start) if header else "any tensor"
        raise CheckpointError(f"Cannot read {lost} from {file}: {error}. {REMEDY}") from error

    mapped = functools.cache(functools.partial(_map, file, size))

    def read(spec: Spec, first: int) -> torch.Tensor:
        data = mapped()[first : first + spec.nbytes]
        return (
            (data.clone() if first % spec.dtype.itemsize else data)
            .view(spec.dtype)
            .view(spec.shape)
        )

    tensors = {}
    for name, spec in specs.items():
        weights = math.prod(max(1, length) for length in spec.shape)
        limits.check_limit(f"Weights in {name} of {file}", weights, limits.WEIGHTS_IN_A_TENSOR)
        reader = functools.partial(read, spec, start + header[name]["data_offsets"][0])
        tensors[name] = Lazy(spec, reader, file=file)
    return tensors


def exceeds_memory(file: str) -> bool:
    """Linux then refuses to map it in the way that torch and safetensors do."""
    if sys.platform != "linux":
        return False
    try:
        with Path(file).open("rb") as opened, mmap.mmap(opened.fileno(), 0, mmap.MAP_PRIVATE):
            return False
    except OSError as error:
        return error.errno == errno.ENOMEM


def _map(file: str, size: int) -> torch.Tensor:
    """Writing to it changes only this process's copy."""
    if not exceeds_memory(file):
        return torch.from_file(file, shared=False, size=size, dtype=torch.uint8, device="cpu")
    with Path(file).open("rb") as opened:  # Not for all files, since this way keeps it open.
        pages = mmap.mmap(opened.fileno(), size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=torch.uint8)


def _read_header(file: str, size: int) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and each tensor's entry."""
    with Path(file).open("rb") as opened:
        length = int.from_bytes(opened.read(8), "little")
        if length > min(size - 8, limits.JSON_BYTES):
            raise ValueError("its header is cut short, or too long")
        header = dict(json.loads(opened.read(length)))
    header.pop("__metadata__", None)
    return 8 + length, header


def _first_cut(header: dict[str, Any], available: int) -> str:
    with contextlib.suppress(LookupError, TypeError, ValueError):
        ends = ((entry["data_offsets"][1], name) for name, entry in header.items())
        return min(end for end in ends if end[0] > available)[1]
    return "any tensor"


def take_parts(tensors: Tensors, owner: str, parts: Iterable[str]) -> list[Lazy]:
    """Removes each `owner.part` from `tensors`."""
    names = [f"{owner}.{part}" for part in parts]
    if missing := [name for name in names if name not in tensors]:
        beside = next((tensors[name].file for name in names if name in tensors), "The checkpoint")
        raise CheckpointError(f"{beside} lacks {missing[0]}. {REMEDY}")
    return [tensors.pop(name) for name in names]


def add_decoded(tensors: Tensors, name: str, decoded: Lazy) -> None:
    if name in tensors:
        raise CheckpointError(
            f"{tensors[name].file} holds {name} twice: it is also there compressed. {REMEDY}"
        )
    tensors[name] = decoded


def main_dtype(tensors: Iterable[Lazy]) -> torch.dtype:
    """That of most weights."""
    sizes: Counter[torch.dtype] = Counter()
    for spec in (lazy.spec for lazy in tensors):
        if spec.dtype.is_floating_point:
            sizes[spec.dtype] += math.prod(spec.shape)
    return max(sizes, key=sizes.__getitem__, default=torch.float32)
