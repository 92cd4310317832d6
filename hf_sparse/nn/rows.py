"""Decodes only the part of a weight that is used, such as one expert or a few rows of a table."""

from typing import Any

import torch

from hf_sparse.nn.arrangement import to_dense
from hf_sparse.nn.writing import Reference

aten = torch.ops.aten

# A product's bits may depend on its weight's address, up to a multiple of this many bytes.
_ALIGNMENT = 64


def decode_view(reference: Reference, view: torch.Tensor) -> torch.Tensor | None:
    """Returns the values of a view of the weight, or None if it spans too much to gain by this."""
    if not reference.decodes_in_parts or not view.numel():
        return None
    count, start = reference.stored.shape[0], int(view.storage_offset())
    width = reference.stored.shape.numel() // count
    last = start + sum(
        (size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True)
    )
    first, end = start // width, last // width + 1
    while first * width * view.dtype.itemsize % _ALIGNMENT:
        first -= 1
    if end > count or 2 * (end - first) > count:
        return None
    rows = _decode_rows(reference, torch.arange(first, end, device=view.device))
    return rows.as_strided(view.shape, view.stride(), start - first * width)


def gather(reference: Reference, op: Any, args: tuple[Any, ...]) -> torch.Tensor | None:
    """Runs `op` if it only picks along the first axis of `args[0]`, which is the whole weight."""
    weight, index = args[0], _index_of(op, args)
    if not (reference.decodes_in_parts and type(index) is torch.Tensor and index.is_contiguous()):
        return None
    if index.dtype not in (torch.int64, torch.int32) or not 0 < index.numel() < len(weight):
        return None
    # The same op on the rows' numbers follows torch's own rules for an index out of range.
    numbers = op(torch.arange(len(weight), device=weight.device)[:, None], *args[1:])
    rows = _decode_rows(reference, numbers.reshape(-1))
    return rows.view(*numbers.shape[:-1], *weight.shape[1:])


def _index_of(op: Any, args: tuple[Any, ...]) -> object:
    if op is aten.embedding.default and args[0].dim() == 2:
        return args[1]
    if op is aten.index.Tensor and len(args[1]) == 1:
        return args[1][0]
    return args[2] if op is aten.index_select.default and args[1] == 0 else None


def _decode_rows(reference: Reference, rows: torch.Tensor) -> torch.Tensor:
    return to_dense(reference.stored.select(rows), reference.dtype)


def reads_nothing(op: Any, args: tuple[Any, ...]) -> bool:
    """Returns whether this is a product with no input, as for an expert that no token chose."""
    is_product = op in (aten.mm.default, aten.linear.default, aten.matmul.default)
    return is_product and not args[0].numel()
