"""The registry of formats by name, and of layouts by name and version."""

from hf_sparse.format_names import AUTO, FORMAT_NAMES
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

DENSE = "dense"

_WRITTEN = (
    TwoFour(),
    Bitmask(),
    Huffman(),
    Fixed12(),
    Stacked(TwoFour(), Huffman()),
    Stacked(Bitmask(), Huffman()),
)
_BY_NAME = {format.name: format for format in _WRITTEN}
FORMATS: dict[str, Format] = {name: _BY_NAME[name] for name in FORMAT_NAMES}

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
