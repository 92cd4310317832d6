"""Runs a command, and turns any failure into one line and a nonzero exit."""

import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import hf_sparse
from hf_sparse.cli.arguments import parse
from hf_sparse.text import plain


def _one_line(text: object) -> str:
    return plain(" ".join(str(text).split()))


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"hf-sparse: warning: {_one_line(message).removeprefix('hf_sparse: ')}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            if args.module != "onnx":
                hf_sparse._load_api()
            module = importlib.import_module(f"hf_sparse.cli.commands.{args.module}")
            status = getattr(module, args.function)(args)
            sys.stdout.flush()
    except KeyboardInterrupt:
        print("hf-sparse: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if args.traceback:
            raise
        print(f"hf-sparse: error: {_one_line(error) or repr(error)}", file=sys.stderr)
        return 1
    return status or 0
