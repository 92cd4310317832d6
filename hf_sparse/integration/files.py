"""Finds a checkpoint's weight files, and reads what they hold without reading the weights."""

import json
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError
from transformers.modeling_utils import load_state_dict
from transformers.utils import (
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
    cached_file,
)

from hf_sparse.errors import CheckpointError
from hf_sparse.formats import Spec


def weight_files(source: str) -> list[str]:
    """Paths of the files that `from_pretrained(source)` reads, downloaded if need be."""
    for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME):
        path = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
        if path is not None and name.endswith(".json"):
            shards = set(json.loads(Path(path).read_bytes())["weight_map"].values())
            return [str(cached_file(source, shard)) for shard in sorted(shards)]
        if path is not None:
            return [path]
    raise CheckpointError(f"{source} has no {SAFE_WEIGHTS_NAME}. Give a whole model's folder.")


def read_specs(files: Iterable[str]) -> dict[str, Spec]:
    """The dtype and shape of each tensor in these files."""
    specs = {}
    for file in files:
        try:
            tensors = load_state_dict(file, map_location="meta")
        except (OSError, SafetensorError) as error:
            raise CheckpointError(
                f"Cannot read {file}: {error}. Copy or download the checkpoint again."
            ) from error
        specs.update({name: Spec(t.dtype, tuple(t.shape)) for name, t in tensors.items()})
    return specs
