"""Reads text files as editors on any system save them."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

_ENCODINGS = {  # UTF-32's little-endian mark starts with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_lines(path: Path) -> Iterator[str]:
    """Lines that end in "\\n", whatever they end in on disk, without a byte order mark."""
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"{path} is not a file. Check its spelling.")
    with path.open("rb") as raw:
        start = raw.peek(4)  # Not read, so that a pipe works too.
        marked = (name for mark, name in _ENCODINGS.items() if start.startswith(mark))
        try:
            for line in io.TextIOWrapper(raw, next(marked, "utf-8-sig")):
                if "\0" in line:
                    raise UnicodeError
                yield line
        except UnicodeError:
            raise ValueError(f"{path} is not UTF-8 text. Save it as that.") from None
