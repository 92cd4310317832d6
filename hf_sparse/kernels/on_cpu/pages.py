"""Asks Linux for huge pages, since a large new tensor's page faults cost more than decoding it."""

import ctypes
import mmap

import torch

_HUGE_PAGE = 2 << 20
_LEAST_NBYTES = 32 << 20  # Below this, malloc reuses pages that are already mapped.


def prefer_huge_pages(tensor: torch.Tensor) -> None:
    """Only advice: where the system declines, nothing changes."""
    if tensor.nbytes >= _LEAST_NBYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        start = ctypes.c_void_p(tensor.data_ptr() + skipped)
        length = ctypes.c_size_t((tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
