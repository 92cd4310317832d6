"""Experts' weights as Transformers' `batched_mm` sees them when they are fused on a GPU.

That implementation gathers a matrix for each token and expert, and calls `bmm`. Here gathering only
notes the numbers, and `bmm` is one kernel that reads each matrix where it lies, compressed.
"""

from typing import Any

import torch

from hf_sparse.formats import CompressedTensor, ops


class ChosenExperts:
    """All of a weight's matrices, or after indexing those that are `chosen`."""

    def __init__(
        self, stored: CompressedTensor, transposed: bool, chosen: torch.Tensor | None = None
    ) -> None:
        self._stored, self._transposed, self._chosen = stored, transposed, chosen

    def __getitem__(self, chosen: torch.Tensor) -> "ChosenExperts":
        return ChosenExperts(self._stored, self._transposed, chosen)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.bmm or kwargs:
            raise NotImplementedError(
                f"This version of Transformers calls {func} on experts, for which there is no "
                'fused kernel. Use matmul="exact".'
            )
        left, right = args
        if isinstance(left, ChosenExperts):
            return left._multiply(right.squeeze(2), is_transposed=False).unsqueeze(2)
        return right._multiply(left.squeeze(1), is_transposed=True).unsqueeze(1)

    def _multiply(self, x: torch.Tensor, is_transposed: bool) -> torch.Tensor:
        """The kernel checks nothing, so this does."""
        stored, chosen = self._stored, self._chosen
        if (
            chosen is None
            or is_transposed != self._transposed
            or x.shape != (*chosen.shape, stored.shape[2])
            or (x.dtype, x.device, chosen.device) != (stored.dtype, stored.device, stored.device)
        ):
            raise RuntimeError(
                f"Fused experts of {list(stored.shape)} {stored.dtype} on {stored.device} cannot "
                f'take {list(x.shape)} {x.dtype} on {x.device}. Use matmul="exact".'
            )
        payloads = stored.ordered_payloads()
        return ops.multiply_chosen(payloads, stored.format, x, chosen, stored.shape)
