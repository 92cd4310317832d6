"""How a module's dense weight relates to the matrix, or the stack of them, that a format holds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

Shape = tuple[int, ...]

# Formats pad and index each row, which wastes too much on a shorter one.
_LEAST_ROW = 256


def transpose(matrices: torch.Tensor) -> torch.Tensor:
    return matrices.mT.clone(memory_format=torch.contiguous_format)


def to_dense(decoded: torch.Tensor, dtype: torch.dtype, transposed: bool = False) -> torch.Tensor:
    """Returns a decoded weight in the dtype and orientation that the dense module gives it."""
    decoded = decoded if decoded.dtype == dtype else decoded.to(dtype)
    return transpose(decoded) if transposed else decoded


def folded_shape(shape: Sequence[int]) -> Shape:
    """Returns two or three axes with long rows. The first stays, so that it can be indexed."""
    if len(shape) <= 2:
        return tuple(shape)
    if shape[-1] < _LEAST_ROW:
        return shape[0], math.prod(shape[1:])
    return shape[0], math.prod(shape[1:-1]), shape[-1]


class Arrangement(NamedTuple):
    """A weight is held as it is, with its last two axes swapped, or folded.

    A folded one, such as a convolution's, keeps its `shape` here. It also keeps any `strides` that
    are not the usual ones, since torch chooses kernels by them, as it does for channels_last.
    """

    transposed: bool = False
    shape: Shape | None = None
    strides: Shape | None = None

    @classmethod
    def folding(cls, dense: torch.Tensor) -> "Arrangement":
        usual = torch.empty(dense.shape, device="meta")
        # This closes any gaps between the elements, as a copy of the tensor would.
        like = torch.empty_like(torch.empty_strided(dense.shape, dense.stride(), device="meta"))
        strides = None if like.stride() == usual.stride() else like.stride()
        return cls(False, tuple(dense.shape), strides)

    def fitting(self, dense: torch.Tensor) -> "Arrangement":
        """Returns the arrangement of the same weight once it has been set to `dense`."""
        return self if self.shape is None else self.folding(dense)

    @property
    def keeps_order(self) -> bool:
        """Returns whether the elements lie in the dense weight's memory as they are decoded."""
        return not self.transposed and self.strides is None

    def dense_shape(self, held: Sequence[int]) -> Shape:
        if self.shape is not None:
            return self.shape
        return (*held[:-2], held[-1], held[-2]) if self.transposed else tuple(held)

    def held_shape(self, dense: Sequence[int]) -> Shape:
        return self.dense_shape(dense) if self.shape is None else folded_shape(dense)

    def empty(self, held: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Returns a meta tensor with the dense weight's shape and strides."""
        if self.strides is None:
            return torch.empty(self.dense_shape(held), dtype=dtype, device="meta")
        return torch.empty_strided(self.dense_shape(held), self.strides, dtype=dtype, device="meta")

    def to_held(self, dense: torch.Tensor) -> torch.Tensor:
        if self.shape is not None:
            return dense.reshape(folded_shape(dense.shape))
        return dense.mT if self.transposed else dense

    def to_dense(self, decoded: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if self.shape is None:
            return to_dense(decoded, dtype, self.transposed)
        dense = to_dense(decoded, dtype).reshape(self.shape)
        if self.strides is None:
            return dense
        return dense.new_empty_strided(self.shape, self.strides).copy_(dense)
