"""Finds a checkpoint's files, in a folder or on the Hub."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import is_offline_mode, list_repo_files, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from transformers.modeling_utils import load_state_dict
from transformers.utils import (
    CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
    cached_file,
)

from hf_sparse import limits
from hf_sparse.checkpoint.tensors import Lazy, Tensors, open_tensors
from hf_sparse.errors import REMEDY, CheckpointError
from hf_sparse.formats import Spec

WEIGHTS_KEY = "transformers_weights"  # Under which a config may name its weights' file.
HUB_ARGUMENTS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


@dataclasses.dataclass(frozen=True)
class Location:
    """A folder, a name on the Hub, or one safetensors file."""

    name: str
    hub: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def is_one_file(self) -> bool:
        return self.name.endswith(".safetensors") and Path(self.name).is_file()

    @property
    def folder(self) -> str:
        return str(Path(self.name).parent) if self.is_one_file else self.name

    def inside(self, subfolder: str) -> "Location":
        """Another folder of the same repository, counted from its top."""
        return dataclasses.replace(self, hub={**self.hub, "subfolder": subfolder})

    def file(self, name: str) -> str | None:
        """Its path, once downloaded, or None if there is no such file."""
        return cached_file(
            self.folder, name, _raise_exceptions_for_missing_entries=False, **self.hub
        )

    def read_json(self, name: str) -> dict[str, Any] | None:
        if (path := self.file(name)) is None:
            return None
        limits.check_limit(f"Bytes in {path}", Path(path).stat().st_size, limits.JSON_BYTES)
        try:
            return dict(json.loads(Path(path).read_bytes()))
        except (TypeError, ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is not a JSON object ({error}). Restore it.") from error

    def file_names(self) -> list[str]:
        """Those at its top. Offline, those that are in the cache."""
        subfolder = PurePosixPath(self.hub.get("subfolder") or "")
        if self.is_one_file:
            return [Path(self.name).name]
        if Path(self.name).is_dir():
            return _names_in(Path(self.name, subfolder))
        if not (is_offline_mode() or self.hub.get("local_files_only")):
            try:
                access = {key: self.hub.get(key) for key in ("revision", "token")}
                paths = map(PurePosixPath, list_repo_files(self.name, **access))
                return sorted(path.name for path in paths if path.parent == subfolder)
            except Exception as error:  # No connection is another class in each HTTP library.
                is_refusal = isinstance(error, HfHubHTTPError) and error.response.status_code < 500
                if is_refusal:
                    raise
        return _names_in(self.cached_root() / subfolder)

    def cached_root(self) -> Path:
        """The cache's folder for this revision, however few of its files are there."""
        where: dict[str, Any] = {key: self.hub.get(key) for key in ("revision", "cache_dir")}
        try:
            return Path(
                snapshot_download(self.name, local_files_only=True, allow_patterns=[], **where)
            )
        except LocalEntryNotFoundError as error:
            raise OSError(
                f"{self.name} is not in the cache, and the Hub is out of reach or offline mode is "
                "on. Load it once with a connection."
            ) from error

    def weight_files(self, pickles: bool = False) -> list[str]:
        """Paths of the files that `from_pretrained` reads."""
        if self.is_one_file:
            return [self.name]
        names = [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME]
        names += [WEIGHTS_NAME, WEIGHTS_INDEX_NAME] * pickles
        if named := (self.read_json(CONFIG_NAME) or {}).get(WEIGHTS_KEY):
            self.existing(names := [str(named)])
        for name in names:
            if name.endswith(".json") and (index := self.read_json(name)):
                if not isinstance(index.get("weight_map"), dict):
                    raise CheckpointError(f"{name} in {self.name} has no weight_map. Restore it.")
                places = {str(file): key for key, file in reversed(index["weight_map"].items())}
                return self.existing(sorted(places), places)
            if not name.endswith(".json") and (path := self.file(name)):
                return [path]
        raise CheckpointError(
            f"{self.name} has no {SAFE_WEIGHTS_NAME}. Give a whole model's folder."
        )

    def existing(self, names: Iterable[str], holding: Mapping[str, str] | None = None) -> list[str]:
        """`holding` names a tensor in each file."""
        paths = []
        for name in names:
            is_inside = not PurePosixPath(name).is_absolute() and ".." not in Path(name).parts
            if not is_inside or (path := self.file(name)) is None:
                which = f", which holds {holding[name]}" if holding else ""
                raise CheckpointError(f"{self.name} lacks the file {name}{which}. {REMEDY}")
            paths.append(path)
        return paths


def _names_in(folder: Path) -> list[str]:
    # macOS leaves a hidden twin of each file on some disks.
    return sorted(path.name for path in folder.glob("[!.]*") if path.is_file())


def open_dense(files: list[str]) -> Tensors:
    if files[0].endswith(".safetensors"):
        return open_tensors(files)
    # As from_pretrained reads them: mapped, and with torch's loader that takes only tensors.
    state = {key: t for file in files for key, t in load_state_dict(file).items()}
    return {key: Lazy(Spec(t.dtype, tuple(t.shape)), t.detach) for key, t in state.items()}


def open_shards(files: list[str], source: str) -> Tensors:
    """For one of our own checkpoints. Transformers joins an index's names to it unchecked."""
    if Path(source).is_dir():
        root = Path(os.path.abspath(source))  # noqa: PTH100
        for path in (Path(os.path.abspath(file)) for file in files):  # noqa: PTH100
            if not path.is_relative_to(root):
                raise CheckpointError(
                    f"The index of {source} names {path}, outside it. Restore it."
                )
            if not path.is_file():
                Location(str(path.parent)).weight_files()  # Raises, and names a tensor in it.
        _check_index(Path(files[0]))
    return open_tensors(files)


def _check_index(first: Path) -> None:
    folder, name = first.parent, SAFE_WEIGHTS_INDEX_NAME
    if (index := Location(str(folder)).read_json(name)) is None:
        return
    if first.name != SAFE_WEIGHTS_NAME and not isinstance(index.get("metadata"), dict):
        raise CheckpointError(f"{folder / name} has no metadata. Restore it.")
    if first.name == SAFE_WEIGHTS_NAME and isinstance(index.get("weight_map"), dict):
        # Saving shards leaves an earlier single file, which Transformers would read instead.
        shards = set(map(str, index["weight_map"].values())) - {first.name}
        if shards and all((folder / shard).is_file() for shard in shards):
            raise CheckpointError(
                f"{folder} holds two models: {first.name}, and the shards that {name} lists. "
                "Delete the older."
            )
