"""A model's dense tensors and config, for `decompress` and `export`."""

import copy
from pathlib import Path
from typing import Any

from transformers.utils import GENERATION_CONFIG_NAME

from hf_sparse.checkpoint.location import WEIGHTS_KEY
from hf_sparse.checkpoint.tensors import Tensors, main_dtype
from hf_sparse.convert.source import Source, describe_unused
from hf_sparse.errors import warn
from hf_sparse.hosts.transformers.conversions import saved_tensors


def dense_tensors(source: Source) -> Tensors:
    """Under the names that `save_pretrained` gives, since other readers rename nothing."""
    checkpoint, outline = source.checkpoint, source.checkpoint.outline
    used = {key: lazy for key, lazy in checkpoint.tensors.items() if outline.saved_name(key)}
    outline.check_complete(used, source.name)
    if unused := checkpoint.unused:
        warn(describe_unused(outline.model, unused))
    return saved_tensors(used, outline)


def dense_config(source: Source, tensors: Tensors) -> Any:
    config = copy.deepcopy(source.checkpoint.config)
    config.architectures = config.architectures or [type(source.checkpoint.outline.model).__name__]
    dtype = main_dtype(tensors.values())
    for part in filter(None, (config, *(getattr(config, key) for key in config.sub_configs))):
        vars(part).pop("quantization_config", None)
        vars(part).pop(WEIGHTS_KEY, None)
        part.dtype = dtype
    return config


def copy_description(source: Source, folder: Path) -> None:
    """A config drops the generation settings that older models keep in it."""
    source.copy_companions(folder)
    if (
        source.checkpoint.outline.model.can_generate()
        and GENERATION_CONFIG_NAME not in source.companions
    ):
        source.checkpoint.generation_config().to_json_file(folder / GENERATION_CONFIG_NAME)
