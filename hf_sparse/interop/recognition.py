"""Recognises other projects' checkpoints, and gives their tensors as the dense model's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub.errors import HfHubHTTPError

from hf_sparse.checkpoint.location import Location
from hf_sparse.checkpoint.tensors import Tensors, open_tensors
from hf_sparse.errors import CheckpointError, warn
from hf_sparse.hosts.transformers.outline import Outline
from hf_sparse.interop.compressed_tensors import reading as compressed_tensors
from hf_sparse.interop.compressed_tensors.settings import CONFIG_KEYS, Settings, find_settings
from hf_sparse.interop.dfloat11 import reading as dfloat11

FOREIGN_KEYS = (*CONFIG_KEYS, dfloat11.CONFIG_KEY)


class DFloat11(NamedTuple):
    settings: Any


Foreign = Settings | DFloat11


def recognise(location: Location, *configs: Mapping[str, Any]) -> Foreign | None:
    """Transformers would load these with random weights, and only warn."""
    for config in (part for whole in configs for part in (whole, whole.get("text_config"))):
        if isinstance(config, Mapping) and dfloat11.CONFIG_KEY in config:
            return DFloat11(config[dfloat11.CONFIG_KEY])
        if isinstance(config, Mapping) and (settings := find_settings(config)):
            return settings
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
    _refuse_pickles(location, names)
    if has_config and is_remote:
        return None  # Not worth a download. `load` still refuses any part that it meets.
    files = location.existing(name for name in names if name.endswith(".safetensors"))
    keys = [key for file in files for key in _keys_in(file)]
    if any(key.endswith(dfloat11.MARK) for key in keys):
        return DFloat11({})
    return Settings(None, {}, False) if any(map(is_foreign_part, keys)) else None


def _refuse_pickles(location: Location, names: list[str]) -> None:
    if pickles := [n for n in names if n == "lm_head.pkl" or Path(n).match("layer_*.pkl")]:
        raise CheckpointError(
            f"{location.name} holds DFloat11 0.1's pickles ({pickles[0]}), and opening a pickle "
            "can run any code. Use a later DFloat11 release of the model, or the dense one."
        )


def _keys_in(file: str) -> list[str]:
    try:
        return list(open_tensors([file]))
    except CheckpointError:  # If it is one of the model's own files, loading will say so.
        return []


def is_foreign_part(key: str) -> bool:
    return key.endswith((dfloat11.MARK, compressed_tensors.MARK))


def forget_settings(config: Any) -> None:
    for part in (config, config.get_text_config()):
        for key in FOREIGN_KEYS:
            vars(part).pop(key, None)


def dense_tensors(foreign: Foreign, location: Location, outline: Outline) -> Tensors:
    if isinstance(foreign, DFloat11):
        present = location.file_names()
        if not (names := [name for name in present if name.endswith(".safetensors")]):
            _refuse_pickles(location, present)
        stored = open_tensors(location.existing(names))  # No index lists them.
        tensors = dfloat11.dense_tensors(stored, foreign.settings, outline.shape_of)
    else:
        tensors = compressed_tensors.dense_tensors(
            open_tensors(location.weight_files()),
            foreign,
            outline.layer_of,
            lambda key: outline.shape_of(key) is not None,
        )
    outline.check_complete(tensors, location.name)
    if isinstance(foreign, Settings) and foreign.quantizes_activations:
        warn(
            "activations are not quantized, as this checkpoint's own runtime would have them. The "
            "weights are the same, but outputs differ a little from that runtime's."
        )
    return tensors
