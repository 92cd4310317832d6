"""The exceptions and the warning that hf_sparse raises on its own account."""

import warnings

REMEDY = "Copy or download the checkpoint again, or make it again from the original model."


class FormatError(ValueError):
    """A tensor does not fit the format that was asked for."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, incomplete, inconsistent, or from a newer version."""


class BackendError(RuntimeError):
    """No backend can run here, or the one asked for cannot."""


class SparseWarning(UserWarning):
    """A setting had less effect than its user probably expects."""


def warn(message: str) -> None:
    warnings.warn(f"hf_sparse: {message}", SparseWarning, stacklevel=2)
