"""The segment index in numba. kernels/segments.py describes it."""

import numpy as np

from hf_sparse.kernels.on_cpu.threads import inner_kernel
from hf_sparse.kernels.segments import SEGMENT


@inner_kernel
def segment_start(offsets: np.ndarray, bases: np.ndarray, row: int, col: int, per_tile: int) -> int:
    number = row * offsets.shape[1] + col // SEGMENT
    return bases[number // per_tile] + (offsets[row, col // SEGMENT] & 0xFFFF)
