"""From the names in a checkpoint's files to those in the model."""

import copy
import re
from collections.abc import Iterable
from typing import Any

from transformers.core_model_loading import (
    WeightConverter,
    dot_natural_key,
    rename_source_key,
)


def without_converters(conversions: list[Any]) -> list[Any]:
    """Renamings are safe for payloads, but a converter would split or merge them as weights."""
    return [entry for entry in conversions if not isinstance(entry, WeightConverter)]


def model_names(
    model: Any, keys: Iterable[str], conversions: list[Any], known: Iterable[str]
) -> dict[str, str]:
    """The name that Transformers will give each key of the checkpoint."""
    renamings = copy.deepcopy(without_converters(conversions))  # They remember being used.
    names, known = {}, dict.fromkeys(known, True)
    for key in sorted(set(keys), key=dot_natural_key):
        names[key] = rename_source_key(key, renamings, [], model.base_model_prefix, known)[0]
        if names[key] not in known and key in known:
            names[key] = key
    return names


def block_of(name: str) -> str | None:
    """Such as "model.layers.3", if the name lies in a numbered block."""
    block = re.match(r"(.*?\.\d+)\.", name)
    return block[1] if block else None
