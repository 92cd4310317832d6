"""Calls DFloat11's encoder and kernel, but not its package, which needs older libraries."""

import contextlib
import importlib.util
import io
import runpy
from pathlib import Path
from typing import Any, NamedTuple

import torch

_THREADS, _BYTES_PER_THREAD = 512, 8


class Encoded(NamedTuple):
    """In the order of the kernel's arguments."""

    tables: torch.Tensor
    codes: torch.Tensor
    raw: torch.Tensor
    positions: torch.Tensor
    gaps: torch.Tensor

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self)


class Launch(NamedTuple):
    blocks: int
    threads: int
    arguments: list[Any]
    shared_bytes: int


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, ("dfloat11", "dahuffman")))


def package_file(name: str) -> Path:
    return Path(importlib.util.find_spec("dfloat11").origin).with_name(name)


def encode(weight: torch.Tensor) -> Encoded:
    theirs, flat = runpy.run_path(str(package_file("dfloat11_utils.py"))), weight.flatten()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        codec, _, table = theirs["get_32bit_codec"](theirs["get_codec"](flat)[1])
        *parts, _ = theirs["encode_weights"]([flat], codec, _BYTES_PER_THREAD, _THREADS)
        return Encoded(theirs["get_luts"](table), *parts)


def plan_decode(encoded: Encoded, out: torch.Tensor) -> Launch:
    """How to launch `decode` in their decode.ptx, so that it fills `out`."""
    longest_block = int(encoded.positions.long().diff().max())
    padded = encoded._replace(gaps=torch.nn.functional.pad(encoded.gaps, (0, 1)))  # It reads ahead.
    tensors = [tensor.to(out.device) for tensor in padded]
    sizes = [len(encoded.tables), len(encoded.codes), out.numel()]
    blocks = -(-len(encoded.codes) // (_THREADS * _BYTES_PER_THREAD))
    return Launch(blocks, _THREADS, [*tensors, out, *sizes], 4 * _THREADS + 4 + 2 * longest_block)
