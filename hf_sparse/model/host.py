"""What the core needs to know from a library about that library's models."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from hf_sparse.model.settings import Settings
from hf_sparse.pruning.weights import Weight


class Host(ABC):
    """Each folder in `hosts/` registers one. A module that no host owns is a plain module.

    Every method gets an instance of `model_class`, and names weights from that model down.
    """

    model_class: type[nn.Module]

    @abstractmethod
    def heads(self, model: Any) -> dict[nn.Module, bool]:
        """The layers of its heads, and whether each gives token logits."""

    @abstractmethod
    def declared_ties(self, model: Any) -> Mapping[str, str]:
        """The weights that the library will make one, even if they are still apart."""

    @abstractmethod
    def why_unfit(self, model: Any, weight: str) -> str | None:
        """Why this model's code would not work with that weight compressed, if it would not."""

    def other_experts(self, model: Any) -> Mapping[str, Weight]:
        """The weights that hold a matrix for each expert, in classes that have no layer kind."""
        return {}

    def names_in_files(self, model: Any) -> Mapping[str, Collection[str]]:
        """The weights that each matrix in its dense files goes into, by the name in the files."""
        return {}

    def is_sliced(self, model: Any) -> bool:
        """Whether this process holds only its own slices of the weights."""
        return False

    @abstractmethod
    def prepare(self, model: Any) -> None:
        """Comes before a model is compressed or filled in place, and raises if it cannot be."""

    @abstractmethod
    def adopt(self, model: Any, settings: Settings) -> None:
        """Comes after that, and makes the model tie and save as if it had been loaded so."""

    @abstractmethod
    def record_pruning(self, model: Any, method: str, sparsity: float | str) -> None:
        """Notes how the model was just pruned, where a save will keep it."""


class Hosted(NamedTuple):
    """A host's model, which is the whole or a part of some module."""

    prefix: str  # It ends in a dot, unless it is empty.
    model: nn.Module
    host: Host


_HOSTS: list[Host] = []


def register_host(host: Host) -> None:
    _HOSTS.append(host)


def hosted_parts(module: nn.Module, prefix: str = "") -> Iterator[Hosted]:
    """The outermost models in `module` that a host owns."""
    if host := next((host for host in _HOSTS if isinstance(module, host.model_class)), None):
        yield Hosted(prefix, module, host)
        return
    for name, child in module.named_children():
        yield from hosted_parts(child, f"{prefix}{name}.")
