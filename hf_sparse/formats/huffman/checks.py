"""Checks that `huffman`'s index agrees with its tiers, which keeps the decoders in bounds."""

import numpy as np

from hf_sparse.bits.views import ceil_div
from hf_sparse.formats.huffman.counting import count_onward, index_entry
from hf_sparse.formats.huffman.sizes import BLOCK, SPARE_WORDS
from hf_sparse.kernels.on_cpu.threads import serial_kernel
from hf_sparse.kernels.plans import Plan, Sections, has_open_length


def find_fault(plan: Plan, sections: Sections, last_bits: int) -> str | None:
    """Returns why a decoder must not read these sections, or None if it may."""
    first, tail, table = (sections[name].numpy().ravel() for name in ("first", "tail", "table"))
    if (table[:2] >> 24).any():
        return "its table has a symbol for the digit 3"
    offsets, bases = (sections[name].numpy().ravel() for name in ("tier_offsets", "tier_bases"))
    second_word, per_word = int(sections["escape_starts"][-1]) + 1, 64 // last_bits
    second_end, last_end = _ends(
        first.view(np.uint8), tail.view(np.uint8), offsets.view(np.uint16), bases, 32 * second_word
    )
    fits = (
        second_end >= 0
        and bases[len(bases) // 2] == per_word * ceil_div(second_end, 32)
        and has_open_length(plan, "tail", ceil_div(last_end, per_word) + SPARE_WORDS)
    )
    return None if fits else "its index does not fit its tiers"


@serial_kernel
def _ends(
    first: np.ndarray, tail: np.ndarray, offsets: np.ndarray, bases: np.ndarray, second: int
) -> tuple[int, int]:
    """Returns the fields at which the second tier and the last end, or -1 if the index is wrong."""
    last = bases[len(bases) // 2]
    for block in range(len(offsets) // 2):
        if index_entry(offsets, bases, block) != (second, last):
            return -1, -1
        end = second + count_onward(first, block * BLOCK, min((block + 1) * BLOCK, 4 * len(first)))
        if end > 4 * len(tail):
            return -1, -1
        second, last = end, last + count_onward(tail, second, end)
    return second, last
