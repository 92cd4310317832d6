"""What can be told about the weights of a module whose class no layer kind knows."""

import re

from torch import nn

from hf_sparse.nn.arrangement import folded_shape

_LEAST_WEIGHTS = 1024  # A smaller weight would save less than a format's own tables take.
_LEAST_COLUMNS = 32  # Rows are padded, so a narrower matrix, such as Mamba's A_log, saves little.

_TABLE = re.compile(r"(^|_)(\w*emb\w*|pos|position\w*|tables?|tokens?|codebooks?|wte|wpe)(_|$)")
_ROUTER = re.compile(r"(Router|Gate|Gating)$")


def is_large(parameter: nn.Parameter | None) -> bool:
    """Returns whether it is a float matrix, or has more axes, and is worth compressing."""
    return (
        parameter is not None
        and not nn.parameter.is_lazy(parameter)
        and parameter.dim() > 1
        and parameter.is_floating_point()
        and parameter.numel() >= _LEAST_WEIGHTS
        and parameter.numel() > max(parameter.shape)
        and folded_shape(parameter.shape)[-1] >= _LEAST_COLUMNS
    )


def looks_like_a_table(module: nn.Module, name: str) -> bool:
    """Returns whether the names suggest rows that are looked up or added, as an embedding's are."""
    is_own = name in ("weight", "weights")
    return "Embed" in type(module).__name__ if is_own else bool(_TABLE.search(name.lower()))


def looks_like_a_router(module: nn.Module, name: str) -> bool:
    return name == "weight" and bool(_ROUTER.search(type(module).__name__))
