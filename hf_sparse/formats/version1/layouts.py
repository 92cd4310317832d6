"""The layouts of version 1. The order of each one's parts is fixed, since checksums follow it."""

from collections.abc import Mapping

from hf_sparse.formats.base import Format
from hf_sparse.formats.layout import Layout
from hf_sparse.formats.version1.exponents import Fixed12, Huffman
from hf_sparse.formats.version1.stacked import Stacked
from hf_sparse.formats.version1.unpacked import Unpacked


def version1_layouts(current: Mapping[str, Format]) -> list[Layout]:
    plain = Unpacked(current["plain"], ("values",))
    bitmask = Unpacked(current["bitmask"], ("values", "mask", "offsets", "bases"))
    two_four = Unpacked(current["2:4"], ("values", "positions"))
    return [plain, bitmask, two_four, Huffman(), Fixed12(), Stacked(bitmask), Stacked(two_four)]
