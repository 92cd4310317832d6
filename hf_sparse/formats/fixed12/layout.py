"""The stored form of `fixed12`.

codes    int32 [rows, ceil(cols / 8)]  four bits a weight, first weight lowest, padded with zeros
table    int32 [4]                     the symbol of each code, a byte each, little-endian
raw, escapes, escape_starts            see kernels/exponents.py

Code 0 is symbol 0, which zeros and escapes have. The others are the 15 commonest symbols.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from hf_sparse.bits.views import ceil_div
from hf_sparse.formats.base import ExponentFormat, Spec


def choose_codes(histogram: np.ndarray) -> tuple[np.ndarray, np.ndarray, torch.Tensor]:
    """For each symbol, whether it has a code and the code written for it; and the table."""
    symbols = np.append(0, 1 + np.argsort(-histogram[1:], kind="stable")[:15])
    coded, codes = np.zeros(256, bool), np.zeros(256, np.uint8)
    coded[symbols], codes[symbols] = True, np.arange(16)
    return coded, codes, torch.from_numpy(symbols.astype(np.uint8).view(np.int32))


class Fixed12(ExponentFormat):
    name = "fixed12"
    version = 1
    spare_bits = 0.125
    parts = ("codes", "table", *ExponentFormat.parts)

    def least_nbytes(self, matrix: Spec, nonzeros: int) -> int:
        return math.prod(matrix.shape) * 12 // 8

    def expected_specs(self, matrix: Spec, stored: Mapping[str, Spec]) -> Sequence[Spec]:
        rows, cols = matrix.shape
        return (
            Spec(torch.int32, (rows, ceil_div(cols, 8))),
            Spec(torch.int32, (4,)),
            *super().expected_specs(matrix, stored),
        )
