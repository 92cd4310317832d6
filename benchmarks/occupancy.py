"""How full a fused product keeps a card. These are counts from its compiled kernel, not timings."""

import math
from typing import NamedTuple

import torch

import hf_sparse
from benchmarks.compiling import compiling_for, resources
from hf_sparse.bits.views import Spec, round_up
from hf_sparse.formats import FORMATS, CompressedTensor
from hf_sparse.kernels.on_gpu.readers import WARPS

_REGISTERS = 65536  # In each multiprocessor. A thread gets them in eights.
_RESERVED_SHARED = 1024  # The bytes that CUDA adds to each program's shared memory.


class Card(NamedTuple):
    target: str
    multiprocessors: int
    warps: int  # The most in one multiprocessor.
    shared: int


CARDS = {
    "H100": Card("sm_90", 132, 64, 228 * 1024),
    "RTX 4090": Card("sm_89", 128, 48, 100 * 1024),
}


class Occupancy(NamedTuple):
    programs: int
    bytes_in_flight: float  # For each multiprocessor: the tiles that its programs have asked for.
    last_wave: float  # The share of the card's places that the last programs fill.


def occupancy(packed: CompressedTensor, card: Card) -> Occupancy:
    """At batch 1."""
    format, matrix = FORMATS[packed.format], Spec(packed.dtype, tuple(packed.shape))
    with compiling_for(card.target) as compiled:
        hf_sparse.linear(torch.empty(packed.shape[1], dtype=packed.dtype), packed, matmul="fused")
    launch = format.gpu_product(format.plan(matrix, packed.ordered_payloads()), 1, False)
    (kernel,), tiling = compiled, launch.options["TILING"]
    at_once = min(
        _REGISTERS // (32 * WARPS * round_up(resources(kernel)[0], 8)),
        card.warps // WARPS,
        card.shared // (kernel.metadata.shared + _RESERVED_SHARED),
    )
    places = at_once * card.multiprocessors
    tile_nbytes = WARPS * tiling.rows * tiling.step * packed.nbytes / math.prod(packed.shape)
    in_flight = tile_nbytes * min(places, launch.programs) / card.multiprocessors
    return Occupancy(launch.programs, in_flight, ((launch.programs - 1) % places + 1) / places)
