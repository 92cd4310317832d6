"""The layer kind of Transformers' Conv1D, which is GPT-2's Linear with a transposed weight."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from hf_sparse.nn.arrangement import transpose
from hf_sparse.nn.kinds import LayerKind, register
from hf_sparse.nn.layers import CompressedLayer
from hf_sparse.nn.module import CompressedModule


class CompressedConv1D(CompressedLayer, Conv1D):
    """A Conv1D layer whose weight is compressed."""

    @staticmethod
    def dense_op(x: torch.Tensor, matrix: torch.Tensor, bias: Any) -> torch.Tensor:
        product = torch.addmm(bias, x.view(-1, x.shape[-1]), transpose(matrix))
        return product.view(*x.shape[:-1], len(matrix))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Calls the input `x`, as Conv1D does, since callers may pass it by name."""
        return super().forward(x)


@register
class Conv1DKind(LayerKind):
    """The kind of Conv1D. A subclass keeps its own forward method."""

    dense_class = Conv1D
    is_linear = True

    def is_transposed(self, module: nn.Module) -> bool:
        return True

    def compressed_class(self, module: nn.Module) -> type[CompressedModule] | None:
        return CompressedConv1D if type(module) is Conv1D else super().compressed_class(module)
