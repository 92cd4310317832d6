"""A sparse format whose `values` are stored in a second, lossless format.

    matrix --sparse--> values, and the parts that say where they go
    values --padded with zeros, as rows of WIDTH--> matrix --coder--> values_<part>

It has no kernels of its own: decoding runs the coder's and then the sparse format's.
"""

import math
from collections.abc import Mapping, Sequence

import torch

from hf_sparse.bits.views import as_bits, bits_dtype, ceil_div
from hf_sparse.formats.base import ExponentFormat, Format, SparseFormat, Spec
from hf_sparse.kernels.runs import Runs
from hf_sparse.kernels.segments import SEGMENT

WIDTH = SEGMENT  # Wider rows decode no faster, and need more padding.

_MOST_KEPT_ROWS_IN_A_RUN = 128
_PREFIX = "values_"
# Places cost a bit a weight. With fewer zeros than this, the coder alone spends less on them.
_LEAST_ZEROS = 1 / 32


class Stacked(Format):
    version = 1
    fused_dtypes = ()
    keeps_negative_zero = False

    def __init__(self, sparse: SparseFormat, coder: ExponentFormat) -> None:
        self.sparse, self.coder = sparse, coder
        self.name = f"{sparse.name}+{coder.name}"
        self.parts = (*sparse.parts[1:], *(_PREFIX + part for part in coder.parts))
        self._places, self._raw = len(sparse.parts) - 1, coder.parts.index("raw")
        self.dtypes = coder.dtypes
        self.typical_sparsity = sparse.typical_sparsity
        self.spare_bits = coder.spare_bits

    def least_nbytes(self, matrix: Spec, nonzeros: int) -> int:
        places = math.prod(matrix.shape) // 8
        return places + self.coder.least_nbytes(Spec(matrix.dtype, (1, nonzeros)), nonzeros)

    def is_worth_trying(self, matrix: Spec, nonzeros: int) -> bool:
        weights = math.prod(matrix.shape)
        return weights - nonzeros > _LEAST_ZEROS * weights

    def expected_specs(self, matrix: Spec, stored: Mapping[str, Spec]) -> Sequence[Spec]:
        coded = {part: stored[_PREFIX + part] for part in self.coder.parts}
        values, *places = self._sparse_specs(matrix, math.prod(coded["raw"].shape[:1]))
        kept = Spec(matrix.dtype, (ceil_div(math.prod(values.shape), WIDTH), WIDTH))
        return (*places, *self.coder.expected_specs(kept, coded))

    def _sparse_specs(self, matrix: Spec, kept_rows: int) -> Sequence[Spec]:
        """The sparse format takes as many of the padded values as it can use."""
        offered = Spec(bits_dtype(matrix.dtype), (kept_rows * WIDTH,))
        return self.sparse.expected_specs(matrix, {"values": offered})

    def check_layout(self, matrix: Spec) -> None:
        super().check_layout(matrix)
        self.sparse.check_layout(matrix)

    def find_fault(self, payloads: Sequence[torch.Tensor], matrix: Spec) -> str | None:
        places, coded = payloads[: self._places], payloads[self._places :]
        count, kept_rows = self.sparse.count_values(places, matrix), len(coded[self._raw])
        if count is None or ceil_div(count, WIDTH) != kept_rows:
            return f"its {self.parts[0]} and its other parts disagree"
        return self.coder.find_fault(coded, Spec(matrix.dtype, (kept_rows, WIDTH)))

    def encode(self, matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
        self.check_layout(Spec(matrix.dtype, tuple(matrix.shape)))
        values, *places = self.sparse.encode(matrix)
        values = torch.nn.functional.pad(values.view(-1), (0, -values.numel() % WIDTH))
        return (*places, *self.coder.encode(values.view(matrix.dtype).view(-1, WIDTH)))

    def decode(
        self, payloads: Sequence[torch.Tensor], out: torch.Tensor, runs: Runs | None = None
    ) -> None:
        places, coded = payloads[: self._places], payloads[self._places :]
        kept = out.new_empty((len(coded[self._raw]), WIDTH))
        matrix = Spec(out.dtype, (runs.rows if runs else len(out), out.shape[1]))
        self.coder.decode(coded, kept, runs and self._kept_runs(places, runs, matrix, len(kept)))
        shape = self._sparse_specs(matrix, len(kept))[0].shape
        values = as_bits(kept).view(-1)[: math.prod(shape)].view(shape)
        self.sparse.decode([values, *places], out, runs)

    def _kept_runs(
        self, places: Sequence[torch.Tensor], runs: Runs, matrix: Spec, kept_rows: int
    ) -> Runs:
        """Those that hold the values of `runs`, each to be decoded where it belongs."""
        rows, cols = matrix.shape
        height = min(ceil_div(runs.height * cols, WIDTH), _MOST_KEPT_ROWS_IN_A_RUN)
        count = ceil_div(kept_rows, height)
        bounds = torch.stack([runs.sources, runs.sources + 1]) * runs.height
        values = self.sparse.values_before(places, bounds.clamp(0, rows - 1), cols)
        first, last = torch.where(bounds < rows, values // (height * WIDTH), count - 1)
        is_used = ((bounds[0] >= 0) & (bounds[0] < rows)).long()
        steps = first.new_zeros(count + 2).index_add_(0, first, is_used)
        is_needed = steps.index_add_(0, last + 1, -is_used)[:count].cumsum(0) > 0
        numbers = torch.arange(count, device=first.device)
        return Runs(torch.where(is_needed, numbers, -1), numbers, height, kept_rows)
