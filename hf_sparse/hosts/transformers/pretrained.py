"""A checkpoint of any kind, known by its config and not yet loaded."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers import GenerationConfig, PreTrainedConfig
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from hf_sparse.checkpoint.contents import Contents
from hf_sparse.checkpoint.location import HUB_ARGUMENTS, Location, open_shards
from hf_sparse.checkpoint.reader import open_dense
from hf_sparse.checkpoint.tensors import Tensors
from hf_sparse.errors import CheckpointError
from hf_sparse.hosts.transformers.config import SparseConfig, saved_settings
from hf_sparse.hosts.transformers.config_checks import check_loadable
from hf_sparse.hosts.transformers.config_limits import check_counts
from hf_sparse.hosts.transformers.dense_tensors import from_other_project, from_saved_model
from hf_sparse.hosts.transformers.nested_models import compressed_parts, contents_of
from hf_sparse.hosts.transformers.outline import Outline, empty_model
from hf_sparse.interop.recognition import FOREIGN_KEYS, Foreign, recognise

_FOR_REMOTE_CODE = ("code_revision", "trust_remote_code")
_NOT_FOR_THE_CONFIG = ("quantization_config", "dtype", "torch_dtype", "attn_implementation")


@dataclasses.dataclass
class Checkpoint:
    """A model's files and its config. For a foreign checkpoint, that is the dense model's."""

    location: Location
    config: PreTrainedConfig
    foreign: Foreign | None
    trust_remote_code: bool | None = None
    auto_class: Any = None
    key_mapping: dict[str, str] | None = None
    code_revision: str | None = None

    @property
    def is_compressed(self) -> bool:
        return self.foreign is not None or saved_settings(self.config) is not None

    @property
    def saving_class(self) -> Any:
        config = self.config
        architecture = str((config.architectures or [""])[0])
        if not isinstance(auto_map := getattr(config, "auto_map", {}), dict):
            raise CheckpointError(f"auto_map in config.json is {auto_map!r}. Restore that file.")
        for auto_name, reference in auto_map.items():
            if str(reference).endswith(f".{architecture}") and hasattr(transformers, auto_name):
                return getattr(transformers, auto_name)
        if hasattr(getattr(transformers, architecture, None), "state_dict"):
            return getattr(transformers, architecture)
        if self.auto_class is not None:
            return self.auto_class
        if self.foreign and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM  # DFloat11's own reader assumes so too.
        raise CheckpointError(
            f"config.json names no architecture that Transformers has ({config.architectures}). "
            'Set "architectures" there, or pass auto_class, such as AutoModelForCausalLM.'
        )

    @functools.cached_property
    def outline(self) -> Outline:
        return self.outline_for(self.saving_class, self.config)

    def outline_for(self, model_class: Any, config: PreTrainedConfig) -> Outline:
        revision = self.code_revision or self.location.hub.get("revision")
        model = empty_model(model_class, config, self.trust_remote_code, revision)
        return Outline(model, self.key_mapping)

    @functools.cached_property
    def contents(self) -> Contents | None:
        """What it holds, if it is one of our own."""
        if not (saved := saved_settings(self.config)):
            return None
        settings = SparseConfig.from_dict(saved)
        stored = open_shards(self.location.weight_files(), self.location.name)
        return contents_of(self.config, settings, stored)

    def generation_config(self) -> GenerationConfig:
        """Finds it as `from_pretrained` does. Older models have their settings in config.json."""
        if path := self.location.file(GENERATION_CONFIG_NAME):
            return GenerationConfig.from_pretrained(Path(path).parent)
        if "model_type" in (self.location.read_json(CONFIG_NAME) or {}):
            folder = Path(str(self.location.file(CONFIG_NAME))).parent
            return GenerationConfig.from_pretrained(folder, CONFIG_NAME, _from_model_config=True)
        return GenerationConfig.from_model_config(self.config)

    @property
    def unused(self) -> list[str]:
        return sorted(filter(self.outline.is_unused, self.tensors))

    @functools.cached_property
    def tensors(self) -> Tensors:
        """The dense model's tensors, under the names that they have in the files."""
        if self.foreign:
            return from_other_project(self.foreign, self.location, self.outline)
        if self.contents and self.contents.records:
            check_loadable(self.contents)
            return self.contents.source_tensors()
        if self.contents:
            tensors = from_saved_model(self.contents, self.outline)
            self.outline.check_complete(tensors, self.location.name)
            return tensors
        return open_dense(self.location.weight_files(pickles=True))


def location_of(name: str, kwargs: Mapping[str, Any]) -> Location:
    return Location(name, {key: kwargs[key] for key in HUB_ARGUMENTS if key in kwargs})


def open_checkpoint(name: str, kwargs: dict[str, Any], auto_class: Any = None) -> Checkpoint:
    """Takes `config`, and arguments that change it such as `num_labels`, out of `kwargs`."""
    location = location_of(name, kwargs)
    own, given = location.read_json(CONFIG_NAME) or {}, kwargs.pop("config", None)
    if given is None and "model_type" not in own and recognise(location, own):
        raise CheckpointError(
            f"{name} does not say what model it holds: it has no model_type in a config.json. Pass "
            "the dense model's config as config= (--base NAME on the command line)."
        )
    if given is None and not own and (subfolder := location.hub.get("subfolder")):
        raise CheckpointError(
            f"{name} has no config.json in the subfolder {subfolder!r}. Check it and the revision."
        )
    check_counts(own, f"the config.json of {name}")
    check_counts(kwargs, "the arguments")
    if isinstance(saved := own.get("quantization_config"), dict) and "manifest" in saved:
        SparseConfig.from_dict(saved)  # Some damage would trip Transformers first.
    config = _config(location, given, kwargs)
    kind = recognise(location, own, config.to_dict() if given is not None else {})
    if kind:
        _forget_foreign_settings(config)
    elif not saved_settings(config) and (part := next(compressed_parts(config), None)):
        config.quantization_config = saved_settings(part[1])  # Otherwise no quantizer starts.
    options = {key: kwargs.get(key) for key in (*_FOR_REMOTE_CODE, "key_mapping")}
    return Checkpoint(location, config, kind, auto_class=auto_class, **options)


def _forget_foreign_settings(config: PreTrainedConfig) -> None:
    for part in (config, config.get_text_config()):
        for key in FOREIGN_KEYS:
            vars(part).pop(key, None)


def _config(location: Location, given: Any, kwargs: dict[str, Any]) -> PreTrainedConfig:
    if isinstance(given, PreTrainedConfig):
        return copy.deepcopy(given)
    access: dict[str, Any] = {key: kwargs[key] for key in _FOR_REMOTE_CODE if key in kwargs}
    kept = {*HUB_ARGUMENTS, *access, *_NOT_FOR_THE_CONFIG}
    offered = {key: kwargs.pop(key) for key in list(kwargs) if key not in kept}
    access |= location.hub
    if given is not None and str(given) != location.name:  # These describe the other repository.
        access = {k: v for k, v in access.items() if k not in ("revision", "subfolder")}
    config, unused = transformers.AutoConfig.from_pretrained(
        given or location.folder, return_unused_kwargs=True, **access, **offered
    )
    kwargs.update({key: value for key, value in unused.items() if key in offered})
    return config
