"""Spares a decoded tensor its page faults, which would cost more than decoding it."""

import ctypes
import mmap

import numpy as np
import torch

_HUGE_PAGE = 2 << 20
_LEAST_NBYTES = 32 << 20  # Below this, malloc reuses pages that are already mapped.

# glibc maps a block afresh unless a larger one has been freed before, so a model's largest weight
# would get new pages at every step. This block is freed at once, and is never touched.
np.empty(_LEAST_NBYTES - (1 << 16), np.uint8)


def prefer_huge_pages(tensor: torch.Tensor) -> None:
    """Asks Linux for huge pages. Where the system declines, nothing changes."""
    if tensor.nbytes >= _LEAST_NBYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        start = ctypes.c_void_p(tensor.data_ptr() + skipped)
        length = ctypes.c_size_t((tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
