"""`plain`: the values as they are. Only for 8-bit codes under a scale that no format shrinks."""

import math
from collections.abc import Mapping, Sequence

import torch

from hf_sparse.bits.views import as_bits, bits_dtype
from hf_sparse.formats.base import Format, SparseFormat, Spec
from hf_sparse.kernels.runs import Runs


class Plain(Format):
    name = "plain"
    version = 1
    parts = ("values",)
    dtypes = SparseFormat.dtypes
    fused_dtypes = ()
    keeps_negative_zero = True

    def least_nbytes(self, matrix: Spec, nonzeros: int) -> int:
        return math.prod(matrix.shape) * matrix.dtype.itemsize

    def expected_specs(self, matrix: Spec, stored: Mapping[str, Spec]) -> Sequence[Spec]:
        return (Spec(bits_dtype(matrix.dtype), matrix.shape),)

    def encode(self, matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (as_bits(matrix).clone(),)

    def decode(
        self, payloads: Sequence[torch.Tensor], out: torch.Tensor, runs: Runs | None = None
    ) -> None:
        if runs is None:
            as_bits(out).copy_(payloads[0])
        else:
            runs.copy(payloads[0], as_bits(out))
