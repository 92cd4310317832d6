"""Writes a complete model folder, or nothing."""

import contextlib
import functools
import glob
import os
import shutil
import signal
import tempfile
import threading
import warnings
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import is_offline_mode, snapshot_download

from hf_sparse.errors import SparseWarning
from hf_sparse.integration.card import read_card, without_section
from hf_sparse.integration.files import Location
from hf_sparse.integration.origin import CARD_NAME, LICENCE_FILES, PREPROCESSOR_FILES, matching

# Weights in any framework's format, and their indices. Every other file describes the model.
_WEIGHT_FILES = [
    *("*.safetensors", "*.index.json", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl"),
    *("*.h5", "*.msgpack", "*.ot", "*.tflite", "*.gguf", "*.onnx*"),
]
_CHAT_TEMPLATES = "additional_chat_templates/*"
# The numbered folders are the later stages of a sentence-transformers model.
_SUBFOLDER_FILES = [_CHAT_TEMPLATES, "[0-9]_*/*"]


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
    with (
        _interrupted_when_terminated(),
        tempfile.TemporaryDirectory(prefix=".hf-sparse-", dir=destination.parent) as scratch,
    ):
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        yield new
        for file in filter(Path.is_file, new.rglob("*")):  # People delete the original next.
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        try:
            if destination.exists():
                destination.rename(old)
            new.rename(destination)
        finally:
            if old.exists() and not destination.exists():
                old.rename(destination)


@contextlib.contextmanager
def _interrupted_when_terminated() -> Iterator[None]:
    """So that `kill` cleans up as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def companions_of(source: Location) -> dict[str, Path]:
    """The files that go with the weights: tokenizer, chat templates, licence."""
    subfolder = source.hub.get("subfolder", "")
    root = _download_companions(source, subfolder)
    files = _companions_in(root / subfolder)
    if subfolder:  # The top's other files may describe another model.
        shared = [CARD_NAME, *LICENCE_FILES]
        if not matching(list(files), PREPROCESSOR_FILES):
            shared += [*PREPROCESSOR_FILES, _CHAT_TEMPLATES]
        top = _companions_in(root)
        files = {name: top[name] for name in matching(list(top), shared)} | files
    return files


def _download_companions(source: Location, subfolder: str) -> Path:
    if Path(source.name).is_dir():
        return Path(source.name)
    if is_offline_mode():
        message = "Offline, so only the files that are already in the cache are copied."
        warnings.warn(message, SparseWarning, stacklevel=1)
        return source.cached_root()
    download = functools.partial(
        snapshot_download, source.name, revision=source.hub.get("revision")
    )
    for prefix in {"", glob.escape(f"{subfolder}/") if subfolder else ""}:
        download(allow_patterns=[prefix + name for name in ("config.json", *_SUBFOLDER_FILES)])
        root = download(
            allow_patterns=f"{prefix}*", ignore_patterns=[f"{prefix}*/*", *_WEIGHT_FILES]
        )
    return Path(str(root))


def _companions_in(folder: Path) -> dict[str, Path]:
    files = [file for file in folder.glob("*") if not _is_weights(file)]
    files += [file for pattern in _SUBFOLDER_FILES for file in folder.glob(pattern)]
    return {file.relative_to(folder).as_posix(): file for file in files if file.is_file()}


def copy_companions(companions: dict[str, Path], folder: Path) -> None:
    """Files that `folder` already has are kept."""
    for name, file in companions.items():
        if not (copy := folder / name).exists():
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
    card = read_card(folder / CARD_NAME)
    if (plain := without_section(card)) != card:  # It described the source's formats.
        (folder / CARD_NAME).write_text(plain, "utf-8")


def _is_weights(file: Path) -> bool:
    return any(fnmatch(file.name, pattern) for pattern in _WEIGHT_FILES)


def _is_model(folder: Path) -> bool:
    config = folder / "config.json"
    names_a_model = config.is_file() and b'"model_type"' in config.read_bytes()
    return names_a_model and any(map(_is_weights, folder.iterdir()))
