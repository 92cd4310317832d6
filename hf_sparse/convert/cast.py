"""The commands round a weight only if `--dtype` asks, and never to infinity."""

from typing import Any

import torch

from hf_sparse.bits.views import dtype_name, holds_exactly, matrix_shape, row_chunks
from hf_sparse.checkpoint.tensors import Tensors
from hf_sparse.errors import CheckpointError
from hf_sparse.hosts.transformers.outline import Outline


def refuse_rounding(model: Any, tensors: Tensors, outline: Outline, dtype: torch.dtype) -> None:
    """For a model that was loaded as `dtype`. It may keep some tensors in another."""
    loaded = {name: tensor.dtype for name, tensor in model.state_dict().items()}
    for key, lazy in tensors.items():
        stored = lazy.spec.dtype
        if holds_exactly(dtype, stored) or not outline.saved_name(key):
            continue
        held = loaded.get(outline.renamed(key), dtype)
        if held.is_floating_point and not holds_exactly(held, stored):
            raise CheckpointError(
                f"{key} is {dtype_name(stored)} in a {dtype_name(dtype)} model, and loading "
                f"would round it. Pass --dtype {dtype_name(dtype)} to accept that."
            )


def refuse_overflow(tensors: Tensors, dtype: torch.dtype) -> None:
    for key, lazy in tensors.items():
        if not lazy.spec.dtype.is_floating_point or holds_exactly(dtype, lazy.spec.dtype):
            continue
        matrix = lazy.read().reshape(matrix_shape(lazy.spec.shape))
        for rows in row_chunks(matrix):
            is_infinite = matrix[rows].to(dtype).isinf()
            if is_infinite.any() and (is_infinite & matrix[rows].double().isfinite()).any():
                raise CheckpointError(
                    f"{key} has values beyond the range of {dtype_name(dtype)}, which would become "
                    "infinite. Choose a wider --dtype."
                )
