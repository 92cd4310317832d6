"""The entry in an export's config.json that tells every later card that the model was pruned.

It is an ordinary attribute of the config, so it outlasts any reader and any format.
"""

import copy
from collections.abc import Mapping
from typing import Any

from hf_sparse.errors import CheckpointError
from hf_sparse.model.settings import Settings
from hf_sparse.patterns import parse_sparsity

_KEY = "hf_sparse_pruned"


def history_entry(settings: Settings) -> dict[str, Any]:
    entry = {"sparsity": settings.prune, "base_model": settings.base_model}
    return {_KEY: entry} if settings.prune else {}


def with_history(settings: Settings, config: Mapping[str, Any]) -> Settings:
    """The settings that a card goes by. A later pruning is the one that it tells of."""
    if settings.prune or not (entry := config.get(_KEY)):
        return settings
    told = copy.copy(settings)
    try:
        told.prune = parse_sparsity(entry["sparsity"]).setting
        told.base_model = str(entry["base_model"] or "") or settings.base_model
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{_KEY} in config.json is damaged. Restore or remove it.") from error
    return told
