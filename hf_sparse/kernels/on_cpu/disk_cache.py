"""numba's cache of compiled kernels, made so that no state of the disk can stop or mislead them.

numba has no hook for this, so its private names are used here, and nowhere else.
"""

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from typing import Any

import numba
from numba.core import caching, serialize, sigutils
from numba.core.ccallback import CFunc


class _CheckedFiles:
    """Stands in for numba's index and data files. Whatever is wrong with them is a miss.

    numba writes the index before the data, and reuses the data files' names. After a failed write
    the index may so point to another signature's code, which is why an entry holds its own key.
    """

    def __init__(self, files: Any) -> None:
        self._files = files

    def load(self, key: Any) -> Any:
        try:
            digest, content = self._files.load(key)
            if hashlib.sha256(content).digest() != digest:
                return None
            own_key, data = pickle.loads(content)
        except Exception:  # Unpickling a damaged file may raise anything.
            return None
        return data if own_key == key else None

    def save(self, key: Any, data: Any) -> None:
        content = serialize.dumps((key, data))
        entry = hashlib.sha256(content).digest(), content
        try:
            self._files.save(key, entry)
        except OSError:
            raise
        except Exception:  # Saving reads the index first, so a damaged one must be replaced.
            self.flush()
            self._files.save(key, entry)

    def flush(self) -> None:
        self._files.flush()


class _Cache(caching.FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file: Any = _CheckedFiles(self._cache_file)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # The kernel works, and the next process compiles it.
            super().save_overload(signature, compiled)


def _cache_for(function: Callable[..., Any]) -> Any:
    try:
        return _Cache(function)
    except (OSError, RuntimeError):  # There is nowhere to write a cache.
        return caching.NullCache()


def cached_njit(function: Callable[..., Any], **options: Any) -> Any:
    """As `numba.njit(cache=True)`."""
    kernel = numba.njit(function, **options)
    kernel._cache = _cache_for(function)
    return kernel


def cached_cfunc(function: Callable[..., Any], signature: Any, **options: Any) -> Any:
    """As `numba.cfunc(signature, cache=True)`."""
    types = sigutils.normalize_signature(signature)
    kernel: Any = CFunc(function, types, locals={}, options=options)
    kernel._cache = _cache_for(function)
    kernel.compile()
    return kernel
