"""What is needed to read one version of a format, whether or not it is still written."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch

from hf_sparse.bits.views import Spec, dtype_name
from hf_sparse.errors import Argument, CheckpointError, FormatError
from hf_sparse.kernels.runs import Runs


class Layout(ABC):
    """A way to store a matrix as integer tensors, its payloads, which `parts` names."""

    name: str
    version: int
    parts: tuple[str, ...]
    dtypes: tuple[torch.dtype, ...]
    keeps_negative_zero: bool

    def check_layout(self, matrix: Spec) -> None:
        """Raises FormatError if no matrix of this dtype and shape fits."""
        if matrix.dtype not in self.dtypes:
            held = ", ".join(map(dtype_name, self.dtypes))
            raise FormatError(
                f"{self.name} holds {held}, not {dtype_name(matrix.dtype)}. Load the model with ",
                Argument("dtype", "bfloat16"),
                ", which rounds the weights, or choose another format.",
            )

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

    @abstractmethod
    def expected_specs(self, matrix: Spec, stored: Mapping[str, Spec]) -> Sequence[Spec]:
        """What each part must look like. Sizes that depend on the data come from `stored`."""

    @abstractmethod
    def find_fault(self, payloads: Sequence[torch.Tensor], matrix: Spec) -> str | None:
        """Why a kernel must not run on these CPU payloads, whose dtypes and shapes are right."""

    @abstractmethod
    def decode(
        self, payloads: Sequence[torch.Tensor], out: torch.Tensor, runs: Runs | None = None
    ) -> None:
        """Writes the matrix, or the chosen runs of it, into the contiguous matrix `out`."""
