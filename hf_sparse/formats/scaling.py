"""Weights that came quantized: a format holds their 8-bit codes, which are scaled when decoded.

weight = (code - zero point) * scale        computed in the scale's dtype

scale, zero_point   [ceil(rows / block[0]), ceil(cols / block[1])]
                    in the weight's dtype, as integers of its width
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from hf_sparse.bits.views import bits_dtype, ceil_div
from hf_sparse.formats.base import Spec

CODE_DTYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)
SCALE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
SCALING_PARTS = ("scale", "zero_point")


class Scaling(NamedTuple):
    codes: torch.dtype
    block: tuple[int, int]  # The rows and columns that share a scale.
    has_zero_point: bool

    @property
    def parts(self) -> tuple[str, ...]:
        return SCALING_PARTS[: 1 + self.has_zero_point]

    def expected_spec(self, matrix: Spec) -> Spec:
        return Spec(bits_dtype(matrix.dtype), tuple(map(ceil_div, matrix.shape, self.block)))

    def apply(
        self, codes: torch.Tensor, payloads: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> torch.Tensor:
        weights = codes.to(dtype)
        if self.has_zero_point:
            weights -= self._spread(payloads["zero_point"].view(dtype), codes.shape)
        return weights.mul_(self._spread(payloads["scale"].view(dtype), codes.shape))

    def _spread(self, grid: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        for axis, (step, size) in enumerate(zip(self.block, shape, strict=True)):
            if 1 < step < size:  # Otherwise it broadcasts.
                grid = grid.repeat_interleave(step, axis).narrow(axis, 0, size)
        return grid


class Quantized(NamedTuple):
    """A matrix of codes, with a scale and perhaps a zero point for each block of it."""

    codes: torch.Tensor
    scale: torch.Tensor
    zero_point: torch.Tensor | None
    block: tuple[int, int]

    def t(self) -> "Quantized":
        zero_point = None if self.zero_point is None else self.zero_point.t()
        return Quantized(self.codes.t(), self.scale.t(), zero_point, self.block[::-1])
