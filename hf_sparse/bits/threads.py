"""Compiles numba kernels on first use and runs them on as many threads as torch uses."""

import contextlib
import functools
import os
import threading
import types
from collections.abc import Callable
from typing import Any

import numba
import torch

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def _compile(function: Callable[..., Any], **options: bool) -> Callable[..., Any]:
    jit = functools.partial(numba.njit, function, nogil=True, error_model="numpy", **options)
    try:
        return jit(cache=True)
    except RuntimeError:  # Nowhere to write a cache: compile again in each process.
        return jit()


def serial_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel that other kernels can call. Keep it in their file: the cache watches no other.

    It cannot allocate arrays, and in return pays no atomic reference count for each slice.
    """
    return _compile(function, _nrt=False)


@functools.cache
def _start_pool() -> contextlib.AbstractContextManager[Any]:
    """Starts numba's threads, and returns the guard that callers must hold while using them."""
    threads = torch.get_num_threads()
    numba.get_num_threads()
    if torch.get_num_threads() != threads:  # numba resets the OpenMP runtime shared with torch.
        torch.set_num_threads(threads)
    # numba's last-resort pool aborts the process if two threads enter it.
    return threading.Lock() if numba.threading_layer() == "workqueue" else contextlib.nullcontext()


_starting = threading.Lock()


def parallel_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """A kernel whose `numba.prange` loop is shared among `torch.get_num_threads()` threads."""
    threaded = _compile(function, parallel=True)
    # A twin without threads, for forked children, which OpenMP would kill. The cache goes by name.
    twin = types.FunctionType(function.__code__, function.__globals__)
    twin.__qualname__ = f"{function.__qualname__}_serial"
    serial = _compile(twin)

    @functools.wraps(function)
    def run(*args: Any) -> None:
        threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        if threads == 1 or _forked:
            serial(*args)
            return
        with _starting:
            guard = _start_pool()
        with guard:
            previous = numba.get_num_threads()
            numba.set_num_threads(threads)
            try:
                threaded(*args)
            finally:
                numba.set_num_threads(previous)

    return run
