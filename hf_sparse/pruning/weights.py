"""`Weight`: what the methods prune, which is a layer's matrix or a stack of experts' matrices."""

from typing import NamedTuple

import torch
from torch import nn


class Weight(NamedTuple):
    """One parameter of a module, and how it holds its matrices."""

    module: nn.Module
    attribute: str = "weight"
    is_transposed: bool = False  # Each matrix is then held as [inputs, outputs].
    experts: int = 0  # A stack has this many matrices, one after another along its first axis.
    mixture: nn.Module | None = None  # If it is routed to, this holds it and the other experts.

    @property
    def tensor(self) -> torch.Tensor:
        """Returns what the module multiplies by. On a workbench, that is the working copy."""
        return getattr(self.module, self.attribute)

    @property
    def matrices(self) -> torch.Tensor:
        """Returns a view of the tensor as [outputs, inputs], or as [experts, outputs, inputs]."""
        return self.as_matrices(self.tensor.detach())

    def as_matrices(self, like: torch.Tensor) -> torch.Tensor:
        """Returns that view of anything that has the tensor's shape, such as its gradient."""
        if self.experts and like.dim() == 2:
            like = like.unflatten(0, (self.experts, -1))
        return like.mT if self.is_transposed else like


def each_matrix(matrices: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Returns a view of each matrix in a stack, or the one matrix."""
    return matrices.unbind() if matrices.dim() == 3 else (matrices,)
