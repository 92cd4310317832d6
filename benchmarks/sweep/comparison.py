"""What a model must have in common with the dense one, and how two models differ in that."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from transformers import PreTrainedModel

Tensors = Mapping[str, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class State:
    """A model's tensors, decoded and copied, and what it says about itself."""

    tensors: Tensors
    facts: Mapping[str, object]


def tensor_names(dense: PreTrainedModel) -> list[str]:
    """Buffers that are never saved count too, and a tied weight counts under each name."""
    parameters = dense.named_parameters(remove_duplicate=False)
    buffers = dense.named_buffers(remove_duplicate=False)
    return [name for name, _ in itertools.chain(parameters, buffers)]


def state_of(model: PreTrainedModel, names: Iterable[str]) -> State:
    tensors = {}
    for name in names:
        # A compressed weight is an attribute, and no longer a parameter.
        tensor = functools.reduce(
            lambda owner, key: getattr(owner, key, None), name.split("."), model
        )
        if isinstance(tensor, torch.Tensor):
            with torch.no_grad():
                tensors[name] = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    facts = {
        "model.dtype": model.dtype,
        "the first parameter's dtype": next(model.parameters()).dtype,
        "num_parameters()": model.num_parameters(),
    }
    return State(tensors, facts)


def state_differences(dense: State, found: State) -> Iterator[str]:
    yield from tensor_differences(dense.tensors, found.tensors)
    for name, wanted in dense.facts.items():
        if found.facts[name] != wanted:
            yield f"{name} is {found.facts[name]}, not {wanted}"


def tensor_differences(dense: Tensors, found: Tensors) -> Iterator[str]:
    yield from _name_differences(dense, found)
    for name in (name for name in dense if name in found):
        wanted, own = dense[name], found[name]
        if own.dtype != wanted.dtype:
            yield f"{name} is {own.dtype}, not {wanted.dtype}"
        elif own.shape != wanted.shape:
            yield f"{name} has the shape {list(own.shape)}, not {list(wanted.shape)}"
        elif not torch.equal(_bytes(own), _bytes(wanted)):
            yield f"{name} has other bits"


def file_differences(dense: Path, found: Path) -> Iterator[str]:
    wanted, own = _files(dense), _files(found)
    yield from _name_differences(wanted, own)
    yield from (
        f"{name} has other bytes" for name in wanted if own.get(name, wanted[name]) != wanted[name]
    )


def _name_differences(dense: Mapping[str, object], found: Mapping[str, object]) -> Iterator[str]:
    yield from (f"{name} is missing" for name in dense if name not in found)
    yield from (f"{name} is extra" for name in found if name not in dense)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def _files(folder: Path) -> dict[str, bytes]:
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
