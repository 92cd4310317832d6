"""Builds a length-limited Huffman code from a histogram, and the table that decodes it.

Codes are canonical: ordered by length and then by symbol, they count upwards. The table is indexed
by the next `limit` bits, and an entry is `symbol << 8 | length`.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from hf_sparse.bits.exponents import ESCAPE_BITS

# Either way a 32-bit window holds four codes. The smaller table spans two cache lines, not four.
USUAL_LIMIT = 7
LONGEST_LIMIT = 8

_MOST_SYMBOLS_AT_USUAL_LIMIT = 32


class Code(NamedTuple):
    """For each symbol: whether it has a code, and the length and value written for it."""

    coded: np.ndarray
    lengths: np.ndarray
    values: np.ndarray
    table: np.ndarray


def limit_of(table: torch.Tensor | np.ndarray) -> int:
    return table.shape[0].bit_length() - 1


def limited_lengths(histogram: np.ndarray, limit: int) -> np.ndarray:
    """Optimal code lengths of at most `limit` bits, by Larmore and Hirschberg's package-merge."""
    used = np.flatnonzero(histogram)
    used = used[np.argsort(histogram[used], kind="stable")]
    # An item is its weight times two, plus one for a package, so that leaves win ties.
    levels = [[2 * weight for weight in histogram[used].tolist()]]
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
    limit = USUAL_LIMIT
    if _worth_a_code(histogram, limit).sum() > _MOST_SYMBOLS_AT_USUAL_LIMIT:
        limit = LONGEST_LIMIT
    coded = _worth_a_code(histogram, limit)
    coded[0] = True  # An escape is written as +0.0.
    counts = histogram * coded
    counts[0] += histogram.sum() - counts.sum()

    lengths = limited_lengths(counts, limit)
    symbols = np.flatnonzero(lengths)
    symbols = symbols[np.argsort(lengths[symbols], kind="stable")]
    spans = 1 << limit - lengths[symbols]
    values = np.zeros_like(lengths)
    values[symbols] = (spans.cumsum() - spans) // spans
    # Resizing repeats a lone symbol, whose code covers only half of the table.
    table = np.resize(np.repeat(symbols << 8 | lengths[symbols], spans), 1 << limit)
    written = np.arange(256) * coded
    return Code(coded, lengths[written], values[written], table.astype(np.int16))


def _worth_a_code(histogram: np.ndarray, limit: int) -> np.ndarray:
    """Taking one entry of the table costs every weight about 1 / (entries * ln 2) bits."""
    return histogram * round(ESCAPE_BITS * math.log(2) * (1 << limit)) > histogram.sum()
