"""Reads a pattern as users write it."""

import contextlib
import numbers
import re
from decimal import Decimal

from hf_sparse.patterns.kinds import Blocks, Groups, Pattern, Unstructured

Sparsity = float | str | Pattern


def parse_sparsity(sparsity: object) -> Pattern:
    """Takes 0.5 or "50%", "2:4", and "16x16:0.5" for square blocks."""
    if isinstance(sparsity, Pattern):
        return sparsity
    text = re.sub(r"\s*([:x%])\s*", r"\1", str(sparsity).strip().lower())
    if groups := re.fullmatch(r"(\d+):(\d+)", text):
        kept, size = map(int, groups.groups())
        if 0 < kept <= size:
            return Groups(kept, size)
    elif blocks := re.fullmatch(r"([1-9]\d*)x\1:(.+)", text):
        if share := _fraction(blocks[2]):
            return Blocks(int(blocks[1]), share)
    elif isinstance(sparsity, str | numbers.Real) and (share := _fraction(text)):
        return share
    raise ValueError(
        f"Cannot prune to {sparsity!r}. Give the fraction of zeros, from 0 to below 1 (0.5 or "
        '"50%"), N kept of every M ("2:4"), or a square block and a fraction ("16x16:0.5").'
    )


def _fraction(text: str) -> Unstructured | None:
    with contextlib.suppress(ArithmeticError, ValueError):
        # In decimal, so that "7%" is the same float as 0.07.
        fraction = float(Decimal(text[:-1]) / 100 if text.endswith("%") else text)
        if 0 <= fraction < 1:
            return Unstructured(fraction)
    return None
