"""The registry of layer kinds, which tells `Slot` what it can compress in a module, and how.

Linear and Embedding are registered here, and each host registers its own. The smallest kind names
only a class, whose forward method then runs unchanged on a weight that decodes on use:

    @register
    class PatchKind(LayerKind):
        dense_class = PatchProjection
"""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from hf_sparse.nn.embedding import CompressedEmbedding
from hf_sparse.nn.layers import CompressedLinear
from hf_sparse.nn.module import CompressedModule, DecodingModule, joined_class


class LayerKind:
    """A family of modules whose weights are found and compressed in the same way.

    Each method but `compressed_class` must answer alike for a dense module and a compressed one.
    """

    dense_class: type[nn.Module]
    is_linear = False  # A linear layer multiplies its input by one matrix, called `weight`.
    is_embedding = False  # An embedding looks up rows of one matrix, called `weight`.

    def matches(self, module: nn.Module) -> bool:
        """Returns whether `module` is of this kind. Override it if no one class marks the kind."""
        return isinstance(module, self.dense_class)

    def weight_names(self, module: nn.Module) -> Sequence[str]:
        """Returns the names of the weights that can be compressed, in the module's own order."""
        return ("weight",)

    def is_transposed(self, module: nn.Module) -> bool:
        """Returns whether the dense weights are [..., inputs, outputs]."""
        return False

    def compressed_class(self, module: nn.Module) -> type[CompressedModule] | None:
        """Returns the class that the dense `module` takes on, or None if it must stay dense."""
        own = type(module)
        return joined_class(DecodingModule, own, f"Compressed{own.__name__}")

    def on_compress(self, module: nn.Module, name: str, dense: torch.Tensor) -> None:
        """Runs once the weight `dense` has left the module, and before its payloads arrive."""


_Kind = TypeVar("_Kind", bound=type[LayerKind])

_KINDS: list[LayerKind] = []


def register(kind: _Kind) -> _Kind:
    """Adds a kind to the registry, and returns it so that this can decorate the class.

    The kind that was registered last is asked first, so a host can claim a subclass of Linear.
    """
    _KINDS.insert(0, kind())
    return kind


def kind_of(module: nn.Module) -> LayerKind | None:
    """Returns the kind of a dense or compressed module, or None if no kind matches it."""
    for kind in _KINDS:
        if kind.matches(module):
            return kind
    return None


@register
class LinearKind(LayerKind):
    """The kind of `nn.Linear`. A subclass stays dense, since it may compute something else."""

    dense_class = nn.Linear
    is_linear = True

    def compressed_class(self, module: nn.Module) -> type[CompressedModule] | None:
        is_plain = type(module) in (nn.Linear, NonDynamicallyQuantizableLinear)
        return CompressedLinear if is_plain else None


@register
class EmbeddingKind(LayerKind):
    """The kind of `nn.Embedding` and its subclasses."""

    dense_class = nn.Embedding
    is_embedding = True

    def compressed_class(self, module: nn.Module) -> type[CompressedModule] | None:
        if module.max_norm is not None:  # Each lookup would write to the rows that it reads.
            return None
        own = type(module)
        if own is nn.Embedding:
            return CompressedEmbedding
        # The subclass's forward method stays first, and reaches ours through super().
        return joined_class(own, CompressedEmbedding, f"Compressed{own.__name__}")
