"""Writes a complete model folder, or nothing."""

import contextlib
import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from hf_sparse.convert.companions import is_weights

_SCRATCH = ".hf-sparse-"


def check_destination(source: str, destination: Path, force: bool) -> None:
    resolved = destination.resolve()
    inside = (path for pattern in ("*", "*/*") for path in Path(source).glob(pattern))
    parts = [Path(source), *filter(Path.is_symlink, inside)] if Path(source).exists() else []
    if any(part.resolve().is_relative_to(resolved) for part in parts):
        raise FileExistsError(f"{destination} is or holds the source. Choose another folder.")
    if Path.cwd().is_relative_to(resolved):  # The shell would be left in a deleted folder.
        raise FileExistsError(f"{destination} is or holds the current folder. Name one inside it.")
    _check_free(destination, force)


def _check_free(destination: Path, force: bool) -> None:
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    if not _is_model(destination):
        raise FileExistsError(f"{destination} exists and is not a model. Choose another folder.")
    if not force:
        raise FileExistsError(f"{destination} already holds a model. Pass --force to replace it.")


@contextlib.contextmanager
def staged(destination: Path, force: bool) -> Iterator[Path]:
    """A folder that takes the place of `destination` if the block succeeds."""
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    with (
        _interrupted_when_terminated(),
        tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=destination.parent) as scratch,
    ):
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        yield new
        for path in (*new.rglob("*"), new):  # People delete the original next.
            if path.is_file():  # safetensors writes files that only their owner may read.
                path.chmod(new.stat().st_mode & 0o666)
            _flush(path)
        try:
            _check_free(destination, force)
            if destination.exists():
                destination.rename(old)
            new.rename(destination)
        except OSError as error:
            kept = new.rename(f"{destination}-{Path(scratch).name.removeprefix(_SCRATCH)}")
            raise OSError(f"The result is in {kept}, and could not be moved: {error}") from None
        finally:
            if old.exists() and not destination.exists():
                old.rename(destination)
        _flush(destination.parent)


def _flush(path: Path) -> None:
    if path.is_file():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        return
    with contextlib.suppress(OSError):  # Windows and some file systems cannot flush a folder.
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def _interrupted_when_terminated() -> Iterator[None]:
    """So that `kill`, or a lost terminal, cleans up as Ctrl-C does."""
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    with contextlib.ExitStack() as handlers:
        for number in fatal if is_main else ():
            if signal.getsignal(number) == signal.SIG_DFL:  # Not under nohup.
                signal.signal(number, signal.default_int_handler)
                handlers.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _is_model(folder: Path) -> bool:
    config = folder / "config.json"
    names_a_model = config.is_file() and b'"model_type"' in config.read_bytes()
    return names_a_model and any(map(is_weights, folder.iterdir()))
