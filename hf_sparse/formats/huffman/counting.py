"""Finds a weight's place in each of `huffman`'s tiers, in numba."""

import numpy as np

from hf_sparse.formats.huffman.sizes import PER_TILE
from hf_sparse.kernels.on_cpu.intrinsics import count_ones, load_i64
from hf_sparse.kernels.on_cpu.threads import inner_kernel

_LOW_BITS = 0x5555_5555_5555_5555


@inner_kernel
def _onward_flags(word: int) -> int:
    return word & word >> 1 & _LOW_BITS


@inner_kernel
def count_onward(tier: np.ndarray, start: int, end: int) -> int:
    """Returns the number of 3s from digit `start` up to digit `end` of a tier's bytes."""
    if start >= end:
        return 0
    count = 0
    for at in range(start >> 5, end >> 5):
        count += count_ones(_onward_flags(load_i64(tier, 8 * at)))
    rest = np.int64(0)  # It is read by bytes, since the tier need not be whole words.
    for i in range((end & 31) + 3 >> 2):
        rest |= np.int64(tier[np.uint64((end >> 5) * 8 + i)]) << 8 * i
    count += count_ones(_onward_flags(rest) & (1 << 2 * (end & 31)) - 1)
    if start & 31:
        skipped = _onward_flags(load_i64(tier, 8 * (start >> 5))) & (1 << 2 * (start & 31)) - 1
        count -= count_ones(skipped)
    return count


@inner_kernel
def index_entry(offsets: np.ndarray, bases: np.ndarray, block: int) -> tuple[int, int]:
    """Returns where the second tier and the last go on at a block's start. The arrays are flat."""
    tile = block // PER_TILE
    second = bases[tile] + np.int64(offsets[block])
    return second, bases[len(bases) // 2 + tile] + np.int64(offsets[len(offsets) // 2 + block])
