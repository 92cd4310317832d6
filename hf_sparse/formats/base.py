"""What a format provides, and the steps that all formats share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from hf_sparse.backend import backend_for, kernels, load_kernels
from hf_sparse.bits.views import as_bits, ceil_div, dtype_name, matrix_shape
from hf_sparse.errors import CheckpointError, FormatError
from hf_sparse.kernels.exponents import CHUNK, END, raw_shape
from hf_sparse.kernels.runs import Runs


class Spec(NamedTuple):
    """The dtype and shape of a stored tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}{list(self.shape)}"


class Format(ABC):
    """A way to store a matrix as integer tensors, its payloads.

    A subclass lives in `<package>/layout.py`. Beside it `reference.py`, `cpu.py` and `gpu.py` each
    define `encode(matrix)` and `decode(payloads, out)`. In the last two `decode` also takes `runs`,
    and if there are `fused_dtypes` they define `multiply(payloads, x, bias, rows)`. All get
    contiguous tensors and no empty matrix, and every backend's `encode` gives the same bytes.
    """

    name: str
    version: int
    parts: tuple[str, ...]
    dtypes: tuple[torch.dtype, ...]
    fused_dtypes: tuple[torch.dtype, ...]
    keeps_negative_zero: bool
    typical_sparsity: float | str | None = None  # What benchmarks prune to.
    spare_bits: float = 0  # What a value of trained weights may take above `least_nbytes`.

    def __init__(self) -> None:
        self.package = type(self).__module__.rpartition(".")[0]

    @abstractmethod
    def least_nbytes(self, matrix: Spec, nonzeros: int) -> int:
        """A lower bound on the size, so that "auto" can skip a format that cannot win."""

    def ample_nbytes(self, matrix: Spec, nonzeros: int) -> int:
        """More than trained weights take, for planning memory before they are read."""
        rows, cols = matrix_shape(matrix.shape)
        values = rows * cols if self.keeps_negative_zero else nonzeros
        index, padding, tables = rows * (2 + cols // 64), 2 * rows * (-cols % 8), 1024
        spare = int(values * self.spare_bits / 8) + index + padding + tables
        return self.least_nbytes(matrix, nonzeros) + spare

    def is_worth_trying(self, matrix: Spec, nonzeros: int) -> bool:
        """False where another format is sure to be smaller, but the bound is too loose to tell."""
        return True

    @abstractmethod
    def expected_specs(self, matrix: Spec, stored: Mapping[str, Spec]) -> Sequence[Spec]:
        """What each part must look like. Sizes that depend on the data come from `stored`."""

    def check_layout(self, matrix: Spec) -> None:
        """Raises FormatError if no matrix of this dtype and shape fits."""
        if matrix.dtype not in self.dtypes:
            held = ", ".join(map(dtype_name, self.dtypes))
            raise FormatError(
                f"{self.name} holds {held}, not {dtype_name(matrix.dtype)}. Load the model with "
                "dtype=torch.bfloat16, which rounds the weights, or choose another format."
            )

    def check_values(self, matrix: torch.Tensor) -> None:  # noqa: B027 (most formats take any)
        """Raises FormatError if these values do not fit."""

    def check_stored(self, matrix: Spec, stored: Mapping[str, Spec]) -> None:
        """Raises CheckpointError unless `stored` has the dtypes and shapes that encoding gives."""
        try:
            self.check_layout(matrix)
        except FormatError:
            raise CheckpointError(f"{self.name} cannot hold {matrix}") from None
        if missing := [part for part in self.parts if part not in stored]:
            raise CheckpointError(f"its {self.name} payload lacks {', '.join(missing)}")
        for part, expected in zip(self.parts, self.expected_specs(matrix, stored), strict=True):
            if stored[part] != expected:
                raise CheckpointError(f"its {part} is {stored[part]}, where {expected} belongs")

    def find_fault(self, payloads: Sequence[torch.Tensor], matrix: Spec) -> str | None:
        """Why a kernel must not run on these CPU payloads, whose dtypes and shapes are right."""
        return None

    def encode(self, matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The payloads of a contiguous matrix, on its device, in the order of `parts`."""
        spec = Spec(matrix.dtype, tuple(matrix.shape))
        self.check_layout(spec)
        if matrix.numel() == 0:
            nothing = dict.fromkeys(self.parts, Spec(torch.uint8, (0,)))
            specs = self.expected_specs(spec, nothing)
            return tuple(matrix.new_zeros(part.shape, dtype=part.dtype) for part in specs)
        self.check_values(matrix)
        return tuple(kernels(self.package, matrix.device).encode(matrix))

    def decode(
        self, payloads: Sequence[torch.Tensor], out: torch.Tensor, runs: Runs | None = None
    ) -> None:
        module = kernels(self.package, out.device)
        if runs is None:
            module.decode(payloads, out)
        elif backend_for(out.device) != "reference":
            module.decode(payloads, out, runs)
        else:
            module.decode(payloads, whole := out.new_empty((runs.rows, out.shape[1])))
            runs.copy(as_bits(whole), as_bits(out))


class SparseFormat(Format):
    """Keeps the nonzeros' bits, whatever they mean, in its first part, `values`."""

    dtypes = (
        torch.bfloat16,
        torch.float16,
        torch.float32,
        torch.float8_e4m3fn,
        torch.float8_e5m2,
        torch.float8_e4m3fnuz,
        torch.float8_e5m2fnuz,
        torch.int8,
    )
    fused_dtypes = (torch.bfloat16, torch.float16)
    keeps_negative_zero = False

    @abstractmethod
    def count_values(self, places: Sequence[torch.Tensor], matrix: Spec) -> int | None:
        """How many `values` belong to the other parts, or None if those are inconsistent."""

    def find_fault(self, payloads: Sequence[torch.Tensor], matrix: Spec) -> str | None:
        is_sound = self.count_values(payloads[1:], matrix) == payloads[0].numel()
        return None if is_sound else f"its {self.parts[1]} and its other parts disagree"

    @abstractmethod
    def values_before(
        self, places: Sequence[torch.Tensor], rows: torch.Tensor, cols: int
    ) -> torch.Tensor:
        """How many values come before each of these rows. `places` are the other parts."""


class ExponentFormat(Format):
    """Codes a bf16's exponent. Its last parts are those of kernels/exponents.py."""

    parts: tuple[str, ...] = ("raw", "escapes", "escape_starts")
    dtypes = fused_dtypes = (torch.bfloat16,)
    keeps_negative_zero = True

    def expected_specs(self, matrix: Spec, stored: Mapping[str, Spec]) -> Sequence[Spec]:
        weights = math.prod(matrix.shape)
        return (
            Spec(torch.int32, raw_shape(*matrix.shape)),
            Spec(torch.int64, (min(max(math.prod(stored["escapes"].shape), 1), weights + 1),)),
            Spec(torch.int64, (ceil_div(weights, CHUNK) + 1,)),
        )

    def find_fault(self, payloads: Sequence[torch.Tensor], matrix: Spec) -> str | None:
        escapes, starts = (payload.numpy() for payload in payloads[-2:])
        positions = escapes[:-1] >> 16
        bounded = np.concatenate([[-1], positions, [math.prod(matrix.shape)]])
        if escapes[-1] != END or (np.diff(bounded) <= 0).any():
            return "its escapes are out of order, or outside the matrix"
        if (starts != np.searchsorted(positions, np.arange(len(starts)) * CHUNK)).any():
            return "its escape_starts disagree with its escapes"
        return None


def encode_on_cpu(package: str, matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """For a GPU's tensor. It needs no temporaries on a device that may be nearly full."""
    payloads = load_kernels(package, "cpu").encode(matrix.cpu())
    return tuple(payload.to(matrix.device) for payload in payloads)
