"""Writes a complete model folder, or nothing."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import snapshot_download

# Weights in any framework's format, and their indices. Every other file describes the model.
_WEIGHT_FILES = [
    f"*.{suffix}"
    for suffix in "safetensors bin pt pth ckpt h5 msgpack ot tflite gguf onnx* index.json".split()  # noqa: SIM905
]
_TEMPLATE_FOLDER = "additional_chat_templates"


def check_destination(source: str, destination: Path, force: bool) -> None:
    if Path(source).exists() and Path(source).resolve().is_relative_to(destination.resolve()):
        raise FileExistsError(f"{destination} is or holds the source. Choose another folder.")
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    if not (destination / "config.json").is_file():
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


def copy_companions(source: str, folder: Path) -> None:
    """Copies the tokenizer, chat templates, licence and so on, unless `folder` has its own."""
    root = Path(source)
    if not root.is_dir():
        snapshot_download(source, allow_patterns=f"{_TEMPLATE_FOLDER}/*")
        root = Path(snapshot_download(source, ignore_patterns=["*/*", *_WEIGHT_FILES]))
    for file in (*root.glob("*"), *root.glob(f"{_TEMPLATE_FOLDER}/*")):
        copy = folder / file.relative_to(root)
        is_weights = any(fnmatch(file.name, pattern) for pattern in _WEIGHT_FILES)
        if file.is_file() and not is_weights and not copy.exists():
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
