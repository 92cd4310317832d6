"""An embedding that decodes only the rows that it looks up."""

import torch
from torch import nn

from hf_sparse.nn.functional import LOOKUP
from hf_sparse.nn.module import CompressedModule, to_dense, weight_property
from hf_sparse.torch_internals import assert_async


class CompressedEmbedding(CompressedModule, nn.Embedding):
    weight = weight_property("weight")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        table = self.stored("weight")
        if input.dtype not in (torch.int64, torch.int32) or input.device != table.device:
            raise RuntimeError(
                f"An embedding on {table.device} takes int64 or int32 indices there, not "
                f"{input.dtype} on {input.device}."
            )
        _check_range(input, table.shape[0])
        rows = to_dense(table.select(input.reshape(-1)), self.compute_dtype)
        return rows.view(*input.shape, table.shape[1]).detach()  # Callers add to it in place.

    def route(self, name: str) -> str:
        return LOOKUP

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self._held['weight'].format}"


def _check_range(indices: torch.Tensor, rows: int) -> None:
    """Fails as the dense lookup does: at once on the CPU, and on a GPU without waiting for it."""
    in_range = ((indices >= 0) & (indices < rows)).all()
    if torch.compiler.is_compiling() or not indices.is_cpu or type(indices) is not torch.Tensor:
        assert_async(in_range, "index out of range in an embedding")
    elif not in_range:
        raise IndexError(f"index out of range in an embedding of {rows} rows")
