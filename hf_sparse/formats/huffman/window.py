"""Reads `huffman`'s codes from any bit on, in numba."""

import numpy as np

from hf_sparse.kernels.on_cpu.threads import inner_kernel

u64 = np.uint64


@inner_kernel
def window_at(codes: np.ndarray, position: u64) -> u64:
    """The next 63 bits and a one, whose place then tells how many have been shifted out."""
    at, skipped = position >> u64(6), position & u64(63)
    following = u64(codes[at + u64(1)]) >> u64(1) >> (skipped ^ u64(63))
    return u64(codes[at]) << skipped | following | u64(1)
