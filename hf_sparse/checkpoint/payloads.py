"""A compressed weight in a checkpoint's files, and the checks that come before any kernel."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hf_sparse.checkpoint.tensors import Tensors
from hf_sparse.errors import REMEDY, CheckpointError
from hf_sparse.formats import CompressedTensor, Spec, Stored


class Found(NamedTuple):
    entry: Stored
    parts: Tensors
    keys: list[str]  # The parts' names in the files.

    def dense_spec(self, transposed: bool) -> Spec:
        dtype, (*leading, rows, cols) = self.entry.matrix
        return Spec(dtype, (*leading, cols, rows)) if transposed else self.entry.matrix

    def check_specs(self, name: str) -> None:
        self._check(name, self.entry.check, {part: lazy.spec for part, lazy in self.parts.items()})

    def check_structure(self, name: str) -> None:
        self._check(name, self.entry.check_structure, self.read().payloads)

    def read(self) -> CompressedTensor:
        return self.entry.holding({part: lazy.read() for part, lazy in self.parts.items()})

    def _check(self, name: str, check: Callable[[Any], None], parts: Mapping[str, Any]) -> None:
        try:
            check(parts)
        except CheckpointError as error:
            files = ", ".join(dict.fromkeys(lazy.file for lazy in self.parts.values()))
            raise CheckpointError(
                f"Cannot load {name} from {files or 'the files'}: {error}. {REMEDY}"
            ) from None


def check_structures(found: Mapping[str, Found]) -> None:
    for name, weight in found.items():  # Mostly short NumPy calls, which threads only slow down.
        weight.check_structure(name)
