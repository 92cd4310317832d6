"""Builds a length-limited Huffman code from a histogram, and the table that decodes it.

The table is indexed by the next `limit` bits, and an entry is `symbol << 8 | length`.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from hf_sparse.bits.prefix_codes import canonical_code, limited_lengths
from hf_sparse.kernels.exponents import ESCAPE_BITS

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
    values, symbols = canonical_code(lengths, limit)
    # Resizing repeats a lone symbol, whose code covers only half of the table.
    table = np.resize(symbols << 8 | lengths[symbols], 1 << limit)
    written = np.arange(256) * coded
    return Code(coded, lengths[written], values[written], table.astype(np.int16))


def _worth_a_code(histogram: np.ndarray, limit: int) -> np.ndarray:
    """Taking one entry of the table costs every weight about 1 / (entries * ln 2) bits."""
    return histogram * round(ESCAPE_BITS * math.log(2) * (1 << limit)) > histogram.sum()
