"""How much of a model type stays dense at its real size, which a shrunken model would not show."""

import collections
import copy
import functools

import torch
from transformers import PreTrainedModel

from benchmarks.sweep.dense import Dense
from benchmarks.sweep.overrides import ARGUMENTS
from hf_sparse import SparseConfig
from hf_sparse.formats import AUTO, try_compress
from hf_sparse.model.selection import select

_MOST_ROWS = _MOST_COLUMNS = 256  # A larger matrix shrinks if one of this size does.
_SHRUNKEN = ", in the shrunken model"


def dense_shares(dense: Dense) -> dict[str, float]:
    """For each reason, the share of the matrices' bytes that stay dense with `embeddings=True`."""
    config_class = dense.model_class.config_class
    with torch.device("meta"):
        try:
            arguments = copy.deepcopy(ARGUMENTS.get(config_class.model_type, {}))
            model, remark = dense.model_class(config_class(**arguments)), ""
        except Exception:  # Some default configs are incomplete, and fail in any way.
            model, remark = dense.model_class(config_class.from_pretrained(dense.folder)), _SHRUNKEN
    return {why + remark: share for why, share in _shares_in(model).items()}


def _shares_in(model: PreTrainedModel) -> dict[str, float]:
    selection = select(model, SparseConfig(embeddings=True))
    sizes = {name: own.numel() for name, own in model.named_parameters() if own.dim() > 1}
    shares: dict[str, float] = collections.defaultdict(float)
    for name, size in sizes.items():
        if name not in selection.targets:
            shares[selection.reasons.get(name, "too small")] += size / sum(sizes.values())
        elif not _shrinks(selection.targets[name].slot.held_shape):
            shares["no format is smaller"] += size / sum(sizes.values())
    return shares


def _shrinks(shape: tuple[int, ...]) -> bool:
    rows = torch.Size(shape[:-1]).numel()
    return _sample_shrinks(min(rows, _MOST_ROWS), min(shape[-1], _MOST_COLUMNS))


@functools.cache
def _sample_shrinks(rows: int, columns: int) -> bool:
    values = torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))
    return try_compress(values.bfloat16(), AUTO) is not None
