"""Compiles numba kernels on first use and runs them on as many threads as torch uses."""

import functools
import os
import threading
import types
from collections.abc import Callable
from typing import Any

import numba
import torch

from hf_sparse.kernels.on_cpu.sources import source_digest

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def variant(function: Callable[..., Any], label: str, **names: Any) -> Callable[..., Any]:
    """A copy of `function` that numba caches apart, and in which these global names are changed."""
    scope = {**function.__globals__, **names} if names else function.__globals__
    copy = types.FunctionType(function.__code__, scope)
    copy.__qualname__ = f"{function.__qualname__}_{label}"
    return copy


def inner_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel that only other kernels call.

    It cannot allocate arrays, and in return pays no atomic reference count for each slice.
    """
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(function, error_model="numpy", **options)


def serial_kernel(function: Callable[..., Any], parallel: bool = False) -> Callable[..., Any]:
    """A kernel that Python calls, cached on disk."""
    digest = source_digest([function.__module__])
    named = variant(function, f"{digest}_{'threaded' if parallel else 'serial'}")
    jit = functools.partial(numba.njit, named, nogil=True, error_model="numpy", parallel=parallel)
    try:
        return jit(cache=True)
    except RuntimeError:  # Nowhere to write a cache: compile again in each process.
        return jit()


_pool_lock = threading.Lock()
_this_thread = threading.local()


def _use_threads(count: int) -> bool:
    """Sets this thread's team size in numba. Returns whether threads may enter its pool at once."""
    with _pool_lock:
        before = torch.get_num_threads()
        numba.set_num_threads(count)
        # Starting, numba resets the OpenMP that torch shares.
        if torch.get_num_threads() != before:
            torch.set_num_threads(before)
    return numba.threading_layer() != "workqueue"


def parallel_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """A kernel whose `numba.prange` loop is shared among `torch.get_num_threads()` threads.

    With OpenMP they are torch's own threads, so the two never compete for a core.
    """
    threaded, serial = serial_kernel(function, parallel=True), serial_kernel(function)

    @functools.wraps(function)
    def run(*args: Any) -> None:
        count = torch.get_num_threads()
        if count == 1 or _forked:  # OpenMP would kill a forked child.
            serial(*args)
            return
        if getattr(_this_thread, "count", None) != count:  # Too slow to do on every call.
            _this_thread.shares_pool = _use_threads(min(count, numba.config.NUMBA_NUM_THREADS))
            _this_thread.count = count
        if _this_thread.shares_pool:
            threaded(*args)
        else:
            with _pool_lock:
                threaded(*args)

    return run
