"""The exceptions and the warning that hf_sparse raises on its own account."""

import json
import warnings
from typing import NamedTuple

REMEDY = "Copy or download the checkpoint again, or make it again from the original model."


class Argument(NamedTuple):
    """A setting that a remedy names. It prints as Python, and the command shows it as a flag."""

    name: str
    value: str

    def __str__(self) -> str:
        quoted = json.dumps(self.value, ensure_ascii=False)
        spelled = {"dtype": f"torch.{self.value}", "ignore": f"[{quoted}]"}
        return f"{self.name}={spelled.get(self.name, quoted)}"


class FormatError(ValueError):
    """A tensor does not fit the format that was asked for. Its message joins its `parts`."""

    def __init__(self, *parts: str | Argument) -> None:
        super().__init__("".join(map(str, parts)))
        self.parts = parts


class CheckpointError(ValueError):
    """A checkpoint is damaged, incomplete, inconsistent, or from a newer version."""


class BackendError(RuntimeError):
    """No backend can run here, or the one asked for cannot."""


class SparseWarning(UserWarning):
    """A setting had less effect than its user probably expects."""

    def __init__(self, text: str = "") -> None:
        super().__init__(text)
        self.text = text

    def __str__(self) -> str:
        return f"hf_sparse: {self.text}"


def warn(text: str) -> None:
    warnings.warn(SparseWarning(text), stacklevel=2)
