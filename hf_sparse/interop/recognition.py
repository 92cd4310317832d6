"""Recognises other projects' checkpoints, by their config or else by their tensors' names."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub.errors import HfHubHTTPError

from hf_sparse.checkpoint.counting import may_hold_name_ending
from hf_sparse.checkpoint.location import Location
from hf_sparse.checkpoint.reader import open_tensors
from hf_sparse.errors import CheckpointError
from hf_sparse.interop.compressed_tensors import reading as compressed_tensors
from hf_sparse.interop.compressed_tensors.choosing import is_for_us
from hf_sparse.interop.compressed_tensors.settings import CONFIG_KEYS, Settings, find_settings
from hf_sparse.interop.dfloat11 import reading as dfloat11

FOREIGN_KEYS = (*CONFIG_KEYS, dfloat11.CONFIG_KEY)


class DFloat11(NamedTuple):
    settings: Any


Foreign = Settings | DFloat11


def recognise(location: Location, *configs: Mapping[str, Any]) -> Foreign | None:
    """Says which project wrote it, if one did. Transformers would give it random weights."""
    location.check_tensor_count()  # Every load and every command comes here before any header.
    for config in (part for whole in configs for part in (whole, whole.get("text_config"))):
        if isinstance(config, Mapping) and dfloat11.CONFIG_KEY in config:
            return DFloat11(config[dfloat11.CONFIG_KEY])
        if isinstance(config, Mapping) and (settings := find_settings(config)):
            return settings if is_for_us(settings, location) else None
    if any(config.get("quantization_config") for config in configs):
        return None
    return _recognise_by_files(location, has_config=bool(configs[0]))


def _recognise_by_files(location: Location, has_config: bool) -> Foreign | None:
    is_remote = not Path(location.name).exists()
    try:
        names = location.file_names()
    except HfHubHTTPError:
        if has_config:  # A mirror may serve files and yet not list them.
            return None
        raise
    refuse_pickles(location, names)
    if has_config and is_remote:
        return None  # That is not worth a download, and `load` refuses any part that it meets.
    files = location.existing(name for name in names if name.endswith(".safetensors"))
    if _holds(files, dfloat11.MARK):
        return DFloat11({})
    return Settings(None, {}, False) if _holds(files, compressed_tensors.MARK) else None


def refuse_pickles(location: Location, names: list[str]) -> None:
    if pickles := [name for name in names if re.fullmatch(r"(lm_head|layer_\d+)\.pkl", name)]:
        raise CheckpointError(
            f"{location.name} holds DFloat11 0.1's pickles ({pickles[0]}), and opening a pickle "
            "can run any code. Use a later DFloat11 release of the model, or the dense one."
        )


def _holds(files: list[str], mark: str) -> bool:
    likely = (file for file in files if may_hold_name_ending(file, mark))
    return any(key.endswith(mark) for file in likely for key in _keys_in(file))


def _keys_in(file: str) -> list[str]:
    try:
        return list(open_tensors([file]))
    except CheckpointError:  # If it is one of the model's own files, loading will say so.
        return []


def is_foreign_part(key: str) -> bool:
    return key.endswith((dfloat11.MARK, compressed_tensors.MARK))
