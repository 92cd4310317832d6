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
_DTYPES = ("bfloat16", "float16", "float32")
_DEVICE_HELP = "default: cuda if there is one, else cpu"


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


def _shape(text: str) -> tuple[int, int]:
    rows, times, cols = text.lower().partition("x")
    if not times:
        raise argparse.ArgumentTypeError(f"{text!r} is not OUTPUTSxINPUTS, such as 14336x4096")
    return _positive(rows), _positive(cols)


def _add_bench_arguments(bench: argparse.ArgumentParser) -> None:
    add, default = bench.add_argument, "default: %(default)s"
    add("--only", choices=("layers", "model"), help="default: both")
    add("--formats", nargs="+", choices=FORMATS, type=str.lower, help="default: all")
    add("--shapes", nargs="+", type=_shape, metavar="OUTxIN", help="default: Llama-8B's")
    add("--batches", nargs="+", type=_positive, default=[1, 8, 64, 512], metavar="N", help=default)
    add("--working-set-mb", type=_positive, default=256, help=f"more than the cache; {default}")
    add("--seconds", type=float, default=0.3, help=f"spent on each layer timing; {default}")
    add("--tokens", type=_positive, default=32, help=f"generated in each run; {default}")
    add("--runs", type=_positive, default=3, help=f"of which the fastest counts; {default}")
    add("--threads", type=_positive, help="default: torch's")
    add("--device", help=_DEVICE_HELP)
    add(
        "--output",
        default=".",
        metavar="FOLDER",
        help="for bench.json and bench.png; default: here",
    )


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hf-sparse", description="Run models from compressed weights.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, module: str, summary: str, writes: bool = False) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name,
            help=summary,
            description=summary.capitalize() + ".",
            epilog="Put SRC before any option that takes a list.",
        )
        command.set_defaults(module=module)
        command.add_argument(
            "source", metavar="SRC", help=_SOURCE_HELP, nargs="?" if name == "bench" else None
        )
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
        "--dtype", choices=_DTYPES,
        help="cast the weights first, which may round them; default: keep SRC's",
    )  # fmt: skip

    add("decompress", "convert", "write a plain dense copy of a compressed model", writes=True)
    add("inspect", "show", "show each layer's format and size")
    verify = add("verify", "verify", "check a compressed model")
    verify.add_argument("--against", metavar="DENSE", help="compare every bit with this model")
    verify.add_argument("--dtype", choices=_DTYPES, help="cast DENSE first, as compress did")

    generate = add("generate", "show", "continue or answer a prompt")
    generate.add_argument("prompt", metavar="PROMPT")
    generate.add_argument("--max-new-tokens", type=_positive, default=64, help="default: 64")
    generate.add_argument("--device", help=_DEVICE_HELP)
    generate.add_argument("--raw", action="store_true", help="do not apply the chat template")

    _add_bench_arguments(add("bench", "bench", "time each format beside dense, on this device"))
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
