"""What a format provides, and the steps that all formats share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import torch

from hf_sparse.backend import kernels, load_kernels
from hf_sparse.bits.exponents import CHUNK, raw_shape
from hf_sparse.bits.views import ceil_div, dtype_name
from hf_sparse.errors import CheckpointError, FormatError


class Spec(NamedTuple):
    """The dtype and shape of a stored tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}{list(self.shape)}"


class Format(ABC):
    """A way to store a matrix as integer tensors, its payloads.

    A subclass lives in `<package>/layout.py`. Beside it `reference.py`, `cpu.py` and `gpu.py` each
    define `encode(matrix)` and `decode(payloads, out)`; if there are `fused_dtypes`, the last two
    also define `multiply(payloads, x, bias, rows)`. They get contiguous tensors and no empty
    matrix, and every backend's `encode` gives the same bytes.
    """

    name: ClassVar[str]
    version: ClassVar[int]
    parts: ClassVar[tuple[str, ...]]
    dtypes: ClassVar[tuple[torch.dtype, ...]]
    fused_dtypes: ClassVar[tuple[torch.dtype, ...]]
    keeps_negative_zero: ClassVar[bool]
    typical_sparsity: ClassVar[float | str | None] = None  # What benchmarks prune to.

    def __init__(self) -> None:
        self.package = type(self).__module__.rpartition(".")[0]

    @abstractmethod
    def least_nbytes(self, matrix: torch.Tensor) -> int:
        """A cheap lower bound on the size, so that "auto" can skip a format that cannot win."""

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


class SparseFormat(Format):
    """Keeps the nonzeros' bits, whatever they mean."""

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


class ExponentFormat(Format):
    """Codes a bf16's exponent. Its last parts are those of bits/exponents.py."""

    parts: ClassVar[tuple[str, ...]] = ("raw", "escapes", "escape_starts")
    dtypes = fused_dtypes = (torch.bfloat16,)
    keeps_negative_zero = True

    def expected_specs(self, matrix: Spec, stored: Mapping[str, Spec]) -> Sequence[Spec]:
        weights = math.prod(matrix.shape)
        return (
            Spec(torch.int32, raw_shape(*matrix.shape)),
            Spec(torch.int64, (min(max(math.prod(stored["escapes"].shape), 1), weights + 1),)),
            Spec(torch.int64, (ceil_div(weights, CHUNK) + 1,)),
        )


def encode_on_cpu(package: str, matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """For a GPU's tensor. It needs no temporaries on a device that may be nearly full."""
    payloads = load_kernels(package, "cpu").encode(matrix.cpu())
    return tuple(payload.to(matrix.device) for payload in payloads)
