"""Encodes a small CPU matrix in PyTorch alone, to the bytes that `Format.encode` gives.

`Format.encode` takes the CPU's backend, and numba needs seconds to compile its encoders. Most
formats' `reference.py` avoids that, but `bitmask` packs its mask through the backend, and a stacked
format finds its two encoders there.
"""

import importlib
from typing import Any

import torch
from torch.nn.functional import pad

from hf_sparse.backend import load_kernels
from hf_sparse.bits.views import Spec, as_bits, is_nonzero
from hf_sparse.formats.base import Format
from hf_sparse.kernels.exponents import BFLOAT16_WIDTHS
from hf_sparse.kernels.plans import Sections
from hf_sparse.kernels.reference import pack_fields
from hf_sparse.kernels.segments import build_index, count_ones_by_segment


def encode_in_torch(format: Format, matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The payloads of a contiguous CPU matrix that is known to fit the format."""
    return format.pack(Spec(matrix.dtype, tuple(matrix.shape)), _sections(format, matrix))


def _sections(format: Any, matrix: torch.Tensor) -> Sections:
    layout = importlib.import_module(f"{format.package}.layout")
    if hasattr(format, "coder"):
        places = dict(_sections(format.sparse, matrix))
        values = places.pop("values").view(-1)
        kept = pad(values, (0, -len(values) % layout.WIDTH)).view(matrix.dtype)
        coder = load_kernels(format.coder.package, "reference")
        return places | coder.encode(kept.view(-1, layout.WIDTH), BFLOAT16_WIDTHS)
    if format.name == "bitmask":
        flags = is_nonzero(matrix)
        mask = pack_fields(pad(flags, (0, -flags.shape[1] % 8)), 1).view(len(flags), -1)
        offsets, bases = build_index(count_ones_by_segment(mask), layout.PER_TILE)
        values = pad(as_bits(matrix)[flags], (0, layout.PADDING))
        return {"mask": mask, "offsets": offsets, "bases": bases, "values": values}
    return load_kernels(format.package, "reference").encode(matrix)
