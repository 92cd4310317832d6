"""Records in an adapter's config that it is masked, so that it never runs otherwise.

PEFT only warns of a key that it does not know. So the saved file also names an initialisation that
PEFT refuses, whose text is the remedy, and reading it here puts the true one back.
"""

import copy
from collections.abc import Callable
from typing import Any

from hf_sparse.errors import CheckpointError

_KEY = "hf_sparse_masked"
_WAS_SAVED = "_hf_sparse_was_saved"
_INIT = "init_lora_weights"
_GUARD = "This adapter is masked by keep_sparsity. Import hf_sparse before loading it."


def is_masked(config: object) -> bool:
    return getattr(config, _KEY, False)


def was_saved(config: object) -> bool:
    """Returns whether it was read from a file, and so is that of a trained adapter."""
    return getattr(config, _WAS_SAVED, False)


def as_masked(config: Any) -> Any:
    """Returns a copy, since people give one config to several models."""
    masked = copy.copy(config)
    setattr(masked, _KEY, True)
    return masked


def save_guarded(save: Callable[..., Any], config: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_masked(config):
        config = copy.copy(config)
        saved = config.to_dict() | {_KEY: {_INIT: getattr(config, _INIT)}, _INIT: _GUARD}
        config.to_dict = saved.copy
    return save(config, *args, **kwargs)


def read_unguarded(read: Callable[..., Any], cls: type, /, **saved: Any) -> Any:
    entry = saved.pop(_KEY, None)
    if isinstance(entry, dict) and _INIT in entry:
        saved[_INIT] = entry[_INIT]
    elif entry is not None or saved.get(_INIT) == _GUARD:
        raise CheckpointError(f"{_KEY} in adapter_config.json is damaged. Restore that file.")
    config = read(cls, **saved)
    setattr(config, _WAS_SAVED, True)
    return config if entry is None else as_masked(config)
