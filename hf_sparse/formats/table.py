"""The formats, by name. On a tie in size, "auto" takes the earlier one."""

from hf_sparse.formats.base import Format
from hf_sparse.formats.bitmask.layout import Bitmask
from hf_sparse.formats.fixed12.layout import Fixed12
from hf_sparse.formats.huffman.layout import Huffman
from hf_sparse.formats.plain import Plain
from hf_sparse.formats.stacked import Stacked
from hf_sparse.formats.two_four.layout import TwoFour

AUTO = "auto"
DENSE = "dense"

FORMATS: dict[str, Format] = {
    "2:4": TwoFour(),
    "bitmask": Bitmask(),
    "huffman": Huffman(),
    "fixed12": Fixed12(),
    "2:4+huffman": Stacked(TwoFour(), Huffman()),
    "bitmask+huffman": Stacked(Bitmask(), Huffman()),
}

# What a checkpoint may hold. "plain" cannot be asked for.
PLAIN = "plain"
LAYOUTS: dict[str, Format] = {**FORMATS, PLAIN: Plain()}


def check_format_name(name: object) -> str:
    """`name`, if it is "auto" or a format's."""
    if not isinstance(name, str) or (name != AUTO and name not in FORMATS):
        known = ", ".join(map(repr, (AUTO, *FORMATS)))
        raise ValueError(f"There is no format {name!r}. Use one of {known}.")
    return name
