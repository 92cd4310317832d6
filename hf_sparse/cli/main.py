"""Parses the command line, and turns any failure into one line and a nonzero exit."""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from hf_sparse.formats import AUTO, FORMATS

_SOURCE_HELP = "a model's folder, or its name on the Hugging Face Hub"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"hf-sparse: error: {message}. See `{self.prog} --help`.\n")


def _sparsity(text: str) -> float | str:
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return text


def _override(text: str) -> tuple[str, str]:
    pattern, _, format = text.rpartition("=")
    if not pattern:
        raise argparse.ArgumentTypeError(f"{text!r} is not PATTERN=FORMAT")
    return pattern, format


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hf-sparse", description="Run models from compressed weights.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, module: str, summary: str, writes: bool = False) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        command.set_defaults(module=module)
        command.add_argument("source", metavar="SRC", help=_SOURCE_HELP)
        if writes:
            command.add_argument("destination", metavar="DST", help="the folder to write")
            command.add_argument("--force", action="store_true", help="replace a model in DST")
            command.add_argument("--max-shard-size", default="5GB", help="default: %(default)s")
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_argument("--trust-remote-code", action="store_true", help="run SRC's own code")
        command.add_argument("--traceback", action="store_true", help="show an error in full")
        return command

    compress = add("compress", "convert", "write a compressed copy of a model", writes=True)
    compress.add_argument("--format", default=AUTO, choices=(AUTO, *FORMATS), type=str.lower)
    patterns: dict[str, Any] = {"action": "extend", "nargs": "+", "metavar": "PATTERN"}
    compress.add_argument("--targets", help="class names, layer names or re:REGEX", **patterns)
    compress.add_argument("--ignore", help="layers to leave dense", **patterns)
    compress.add_argument(
        "--override", action="append", type=_override, metavar="PATTERN=FORMAT", default=[],
        help="another format for some layers; the first match wins",
    )  # fmt: skip
    compress.add_argument("--prune", type=_sparsity, help="LOSSY: 0.5 or 2:4, by magnitude")
    compress.add_argument(
        "--dtype", choices=("bfloat16", "float16", "float32"),
        help="cast the weights first, which may round them; default: keep SRC's",
    )  # fmt: skip

    add("decompress", "convert", "write a plain dense copy of a compressed model", writes=True)
    add("inspect", "show", "show each layer's format and size")
    verify = add("verify", "verify", "check a compressed model")
    verify.add_argument("--against", metavar="DENSE", help="compare every bit with this model")

    generate = add("generate", "show", "continue or answer a prompt")
    generate.add_argument("prompt", metavar="PROMPT")
    generate.add_argument("--max-new-tokens", type=_positive, default=64, help="default: 64")
    generate.add_argument("--device", help="default: cuda if there is one, else cpu")
    generate.add_argument("--raw", action="store_true", help="do not apply the chat template")
    return parser


def _one_line(text: object) -> str:
    return " ".join(str(text).split())


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"hf-sparse: warning: {_one_line(message).removeprefix('hf_sparse: ')}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            getattr(importlib.import_module(f"hf_sparse.cli.{args.module}"), args.command)(args)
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
    return 0
