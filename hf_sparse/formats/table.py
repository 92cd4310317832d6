"""The formats, by name. On a tie in size, "auto" takes the earlier one."""

from hf_sparse.formats.base import Format
from hf_sparse.formats.bitmask.layout import Bitmask
from hf_sparse.formats.fixed12.layout import Fixed12
from hf_sparse.formats.huffman.layout import Huffman
from hf_sparse.formats.layout import Layout
from hf_sparse.formats.plain import Plain
from hf_sparse.formats.scaling import SCALING_PARTS
from hf_sparse.formats.stacked.layout import Stacked
from hf_sparse.formats.two_four.layout import TwoFour
from hf_sparse.formats.version1.layouts import version1_layouts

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

# What is written today. "plain" cannot be asked for.
PLAIN = "plain"
CURRENT: dict[str, Format] = {**FORMATS, PLAIN: Plain()}

# What a checkpoint may hold, by name and version.
LAYOUTS: dict[tuple[str, int], Layout] = {
    (layout.name, layout.version): layout
    for layout in (*version1_layouts(CURRENT), *CURRENT.values())
}

# The name of every payload that a weight may have, in any layout.
PARTS = tuple(sorted({*SCALING_PARTS, *(part for own in LAYOUTS.values() for part in own.parts)}))


def check_format_name(name: object) -> str:
    """`name`, if it is "auto" or a format's."""
    if not isinstance(name, str) or (name != AUTO and name not in FORMATS):
        known = ", ".join(map(repr, (AUTO, *FORMATS)))
        raise ValueError(f"There is no format {name!r}. Use one of {known}.")
    return name
