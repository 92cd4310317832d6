"""Builds a length-limited Huffman code from a histogram, and the table that decodes it.

Codes are canonical: ordered by length and then by symbol, they count upwards. The table is indexed
by the next `limit` bits, and folded so that short codes, which would fill most of it with
repeats, take few entries:

    index = max(next 5 bits, next `limit` bits - fold)
    entry = symbol << 8 | length            and the table's last entry is `fold`

For real weights every index is then under 64, so a warp's look-up touches one cache line.
"""

from typing import NamedTuple

import numpy as np
import torch

HEAD_BITS = 5
SHORT_LIMIT = 8  # Four codes fit a 32-bit window.
LONG_LIMIT = 11  # Two fit, which decodes more slowly, but rare symbols cost less.

# Short codes lose about 0.06 bit a weight on real tensors, and more with each distinct exponent.
_LONG_CODES_MUST_SAVE_BITS = 0.2


class Code(NamedTuple):
    """The length and value of each symbol's code, both 0 where it is unused, and their table."""

    limit: int
    lengths: np.ndarray
    values: np.ndarray
    table: np.ndarray


def table_size(limit: int) -> int:
    return (1 << limit) + 1


def limit_of(table: torch.Tensor) -> int:
    return table.shape[0].bit_length() - 1


def limited_lengths(histogram: np.ndarray, limit: int) -> np.ndarray:
    """Optimal code lengths of at most `limit` bits, by Larmore and Hirschberg's package-merge."""
    used = np.flatnonzero(histogram)
    used = used[np.argsort(histogram[used], kind="stable")]
    leaves = histogram[used].tolist()
    # An item is its weight times two, plus one for a package, so that leaves win ties.
    levels = [[2 * weight for weight in leaves]]
    for _ in range(limit - 1):
        pairs = zip(levels[-1][::2], levels[-1][1::2], strict=False)
        levels.append(sorted(levels[0] + [(a & ~1) + b | 1 for a, b in pairs]))
    leaves_taken = []
    taken = max(1, 2 * len(used) - 2)  # A lone symbol still gets one bit.
    for level in reversed(levels):
        packages = sum([item & 1 for item in level[:taken]])
        leaves_taken.append(taken - packages)
        taken = 2 * packages
    lengths = np.zeros(len(histogram), np.int64)
    lengths[used] = (np.arange(len(used))[:, None] < leaves_taken).sum(1)
    return lengths


def build_code(histogram: np.ndarray) -> Code:
    """The code for 256 symbols with these counts, of which at least one is positive."""
    short = limited_lengths(histogram, SHORT_LIMIT)
    counts = histogram[histogram > 0]
    worth = histogram @ short - _LONG_CODES_MUST_SAVE_BITS * counts.sum()
    worth -= 16 * table_size(LONG_LIMIT)
    # No code beats the entropy. The margin keeps rounding from ever deciding the bytes.
    if 0.999 * counts @ np.log2(counts.sum() / counts) < worth:
        long = limited_lengths(histogram, LONG_LIMIT)
        if histogram @ long < worth:
            return _canonical(long, LONG_LIMIT)
    return _canonical(short, SHORT_LIMIT)


def _canonical(lengths: np.ndarray, limit: int) -> Code:
    symbols = np.flatnonzero(lengths)
    symbols = symbols[np.argsort(lengths[symbols], kind="stable")]
    spans = 1 << limit - lengths[symbols]
    values = np.zeros_like(lengths)
    values[symbols] = (spans.cumsum() - spans) // spans
    # Resizing repeats a lone symbol, whose code covers only half of the table.
    flat = np.resize(np.repeat(symbols << 8 | lengths[symbols], spans), 1 << limit)

    head = np.count_nonzero(flat & 0xFF <= HEAD_BITS)
    fold = head - (head >> limit - HEAD_BITS)
    windows = np.arange(1 << limit)
    table = np.zeros(table_size(limit), np.uint16)
    table[np.maximum(windows >> limit - HEAD_BITS, windows - fold)] = flat
    table[-1] = fold
    return Code(limit, lengths, values, table.view(np.int16))
