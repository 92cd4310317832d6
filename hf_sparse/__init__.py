"""Run Transformers models from losslessly compressed or sparse weights.

Importing this package registers the quantization method "hf_sparse" with Transformers.
"""

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

__version__ = "0.1.0"


def _load_api() -> None:
    api = importlib.import_module("hf_sparse.api")
    globals().update({name: getattr(api, name) for name in api.__all__}, __all__=api.__all__)


def _is_the_command() -> bool:
    program = (getattr(sys, "argv", None) or [""])[0]
    if program == "-m":  # Python is still looking for the module that it was told to run.
        return sys.orig_argv[-len(sys.argv)] == __name__
    return Path(program).name in ("hf-sparse", "hf-sparse.exe")


if TYPE_CHECKING:
    from hf_sparse.api import *  # noqa: F403
elif not _is_the_command():  # Which loads torch and Transformers only if its arguments need them.
    _load_api()
