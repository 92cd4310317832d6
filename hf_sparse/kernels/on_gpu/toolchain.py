"""Explains Triton's failures on a machine without a C compiler or Python's headers.

Triton builds its driver as a C extension on the first use of `triton.runtime.driver.active`, and
Triton 3.6 also builds a launcher for each kernel signature. Nothing is checked in advance, because
a machine whose Triton cache already holds those extensions needs neither tool.
"""

import contextlib
import os
import subprocess
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from hf_sparse.errors import BackendError

_BUILD_MODULE = "triton.runtime.build"
_INSTALL_COMPILER = "Install gcc or clang (on Debian or Ubuntu: apt install build-essential)"


@contextlib.contextmanager
def explaining_missing_tools() -> Iterator[None]:
    """Raises BackendError if Triton lacks a tool inside the block. Other errors pass unchanged."""
    try:
        yield
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        explanation = _explanation(error)
        if explanation is None:
            raise
        raise BackendError(explanation) from error


def _explanation(error: Exception) -> str | None:
    """Returns what is missing and how to get it, or None if `error` has another cause."""
    modules = [
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    if _BUILD_MODULE not in modules:
        return None
    if isinstance(error, RuntimeError) and "Failed to find C compiler" in str(error):
        return (
            "Triton needs a C compiler to run on a GPU, and found none on the PATH. "
            f"{_INSTALL_COMPILER}, or set CC to a compiler's path."
        )
    compiler = os.environ.get("CC")
    if isinstance(error, OSError) and compiler is not None and error.filename == compiler:
        return (
            f"Triton needs a C compiler to run on a GPU, and cannot run CC={compiler!r} "
            f"({error.strerror}). {_INSTALL_COMPILER} and unset CC, or set CC to a compiler's "
            "path, with no arguments. Then restart Python."
        )
    if isinstance(error, subprocess.CalledProcessError) and _lacks_python_headers(error.cmd):
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        return (
            "Triton needs Python's headers to run on a GPU, and Python.h is missing. Install them "
            f"(on Debian or Ubuntu: apt install python{version}-dev; on Fedora or RHEL: "
            f"dnf install python{version}-devel)."
        )
    return None


def _lacks_python_headers(command: list[str]) -> bool:
    """Triton does not capture the compiler's message, so this repeats its search for Python.h."""
    folders = [str(word)[2:] for word in command if str(word).startswith("-I")]
    if not folders:  # Triton always names some, so this command was not its compiler's.
        return False
    for variable in ("CPATH", "C_INCLUDE_PATH"):
        folders += filter(None, os.environ.get(variable, "").split(os.pathsep))
    return not any(Path(folder, "Python.h").is_file() for folder in folders)
