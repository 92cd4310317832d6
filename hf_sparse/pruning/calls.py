"""What goes into a block, and what comes out of it."""

import copy
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import torch

from hf_sparse.torch_internals import tree_leaves, tree_map_only

Tables = dict[int | str, Any]  # Each is a mapping, by the place or name of its argument.


class Result(NamedTuple):
    """What a block returned, and what it wrote into the mappings that it was given.

    Gemma 4's blocks hand their keys and values to later ones through such a mapping.
    """

    output: Any
    writes: Tables


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def result_of(self, forward: Callable[..., Any]) -> Result:
        tables = self._tables()
        before = {place: dict(table) for place, table in tables.items()}
        output = forward(*self.args, **self.kwargs)
        writes = {
            place: {key: own for key, own in table.items() if own is not before[place].get(key)}
            for place, table in tables.items()
        }
        return Result(output, writes)

    def answer_with(self, result: Result) -> Any:
        """Makes the writes of an earlier run, and returns its output."""
        tables = self._tables()
        for place, entries in result.writes.items():
            tables[place].update(entries)
        return result.output

    def _tables(self) -> Tables:
        arguments: Tables = {**dict(enumerate(self.args)), **self.kwargs}  # type: ignore[dict-item]
        return {place: own for place, own in arguments.items() if isinstance(own, MutableMapping)}


def tensors_in(tree: Any) -> list[torch.Tensor]:
    tensors = []
    for leaf in tree_leaves(tree):
        if isinstance(leaf, MutableMapping):
            tensors += tensors_in(dict(leaf))
        elif isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
    return tensors


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    """Returns a copy of the containers. It also enters mappings that torch takes for leaves."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return change(leaf)
        if not isinstance(leaf, MutableMapping):
            return leaf
        table = copy.copy(leaf)
        table.update(map_tensors(change, dict(leaf)))
        return table

    return tree_map_only(object, visit, tree)
