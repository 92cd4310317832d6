"""Checks that `bitmask`'s index agrees with its mask, which keeps the decoders in bounds."""

import numpy as np

from hf_sparse.formats.bitmask.sizes import PER_TILE
from hf_sparse.kernels.on_cpu.intrinsics import count_ones
from hf_sparse.kernels.on_cpu.threads import inner_kernel, serial_kernel
from hf_sparse.kernels.segments import SEGMENT

_SEGMENT_BYTES = SEGMENT // 8


@inner_kernel
def _word(flags: np.ndarray, at: int) -> np.uint64:
    word = np.uint64(0)
    for i in range(8):
        word |= np.uint64(flags[np.uint64(at + i)]) << np.uint64(8 * i)
    return word


@serial_kernel
def count_values(mask: np.ndarray, offsets: np.ndarray, bases: np.ndarray) -> int:
    """Returns the number of bits set in the mask, or -1 if the index disagrees with it."""
    count = number = 0
    for row in range(len(mask)):
        for segment in range(offsets.shape[1]):
            base = bases[number // PER_TILE]
            if base < 0 or base + (offsets[row, segment] & 0xFFFF) != count:
                return -1
            flags = mask[row, segment * _SEGMENT_BYTES : (segment + 1) * _SEGMENT_BYTES]
            for i in range(0, len(flags) - 7, 8):
                count += count_ones(_word(flags, i))
            for i in range(len(flags) // 8 * 8, len(flags)):
                count += count_ones(flags[i])
            number += 1
    return count
