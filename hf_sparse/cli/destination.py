"""Writes a complete model folder, or nothing."""

import contextlib
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import is_offline_mode, snapshot_download
from transformers.utils import cached_file

from hf_sparse.errors import SparseWarning

# Weights in any framework's format, and their indices. Every other file describes the model.
_WEIGHT_FILES = [
    f"*.{suffix}"
    for suffix in "safetensors bin pt pth ckpt h5 msgpack ot tflite gguf onnx* index.json".split()  # noqa: SIM905
]
# More chat templates, and the later stages of a sentence-transformers model.
_SUBFOLDER_FILES = ["additional_chat_templates/*", "[0-9]_*/*"]


def check_destination(source: str, destination: Path, force: bool) -> None:
    if Path(source).exists() and Path(source).resolve().is_relative_to(destination.resolve()):
        raise FileExistsError(f"{destination} is or holds the source. Choose another folder.")
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    if not _is_model(destination):
        raise FileExistsError(f"{destination} exists and is not a model. Choose another folder.")
    if not force:
        raise FileExistsError(f"{destination} already holds a model. Pass --force to replace it.")


@contextlib.contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A folder that takes the place of `destination` if the block succeeds."""
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".hf-sparse-", dir=destination.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        yield new
        try:
            if destination.exists():
                destination.rename(old)
            new.rename(destination)
        finally:
            if old.exists() and not destination.exists():
                old.rename(destination)


def companion_folder(source: str) -> Path:
    """Where the files that go with the weights are: tokenizer, chat templates, licence."""
    if Path(source).is_dir():
        return Path(source)
    if is_offline_mode():
        message = "Offline, so only the files that are already in the cache are copied."
        warnings.warn(message, SparseWarning, stacklevel=1)
        return Path(str(cached_file(source, "config.json"))).parent
    snapshot_download(source, allow_patterns=_SUBFOLDER_FILES)
    return Path(snapshot_download(source, ignore_patterns=["*/*", *_WEIGHT_FILES]))


def copy_companions(root: Path, folder: Path) -> None:
    """Files that `folder` already has are kept."""
    on_top = (file for file in root.iterdir() if not _is_weights(file))
    for file in (*on_top, *(file for pattern in _SUBFOLDER_FILES for file in root.glob(pattern))):
        copy = folder / file.relative_to(root)
        if file.is_file() and not copy.exists():
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)


def _is_weights(file: Path) -> bool:
    return any(fnmatch(file.name, pattern) for pattern in _WEIGHT_FILES)


def _is_model(folder: Path) -> bool:
    config = folder / "config.json"
    names_a_model = config.is_file() and b'"model_type"' in config.read_bytes()
    return names_a_model and any(map(_is_weights, folder.iterdir()))
