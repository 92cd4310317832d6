"""All that describes a compressed weight but its payloads."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from hf_sparse.bits.views import matrix_shape
from hf_sparse.errors import CheckpointError
from hf_sparse.formats.base import Spec
from hf_sparse.formats.scaling import Scaling
from hf_sparse.formats.table import LAYOUTS
from hf_sparse.formats.tensor import CompressedTensor


class Stored(NamedTuple):
    """Its shape is [..., outputs, inputs], for Conv1D too."""

    format: str
    matrix: Spec
    scaling: Scaling | None = None

    @classmethod
    def describing(cls, tensor: CompressedTensor) -> "Stored":
        return cls(tensor.format, Spec(tensor.dtype, tuple(tensor.shape)), tensor.scaling)

    @property
    def parts(self) -> tuple[str, ...]:
        return LAYOUTS[self.format].parts + (self.scaling.parts if self.scaling else ())

    @property
    def _flat(self) -> Spec:
        return Spec(self.matrix.dtype, matrix_shape(self.matrix.shape))

    def check(self, found: Mapping[str, Spec]) -> None:
        """Raises CheckpointError unless these are the dtypes and shapes of its parts."""
        if self.scaling is None:
            return LAYOUTS[self.format].check_stored(self._flat, found)
        LAYOUTS[self.format].check_stored(Spec(self.scaling.codes, self.matrix.shape), found)
        expected = self.scaling.expected_spec(self.matrix)
        for part in self.scaling.parts:
            if found.get(part) != expected:
                told = found.get(part, "missing")
                raise CheckpointError(f"its {part} is {told}, where {expected} belongs")

    def check_structure(self, payloads: Mapping[str, torch.Tensor]) -> None:
        """After `check`, and before any kernel: raises CheckpointError if one could go astray."""
        format = LAYOUTS[self.format]
        own = [payloads[part].cpu().contiguous() for part in format.parts]
        if self.matrix.nbytes and (fault := format.find_fault(own, self._flat)):
            raise CheckpointError(fault)

    def holding(self, payloads: dict[str, torch.Tensor]) -> CompressedTensor:
        dtype, shape = self.matrix
        return CompressedTensor(self.format, torch.Size(shape), dtype, payloads, self.scaling)
