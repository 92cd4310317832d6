"""A dense model may be saved with a compressed one inside. Only that part's config then says so."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from hf_sparse.checkpoint.checksums import TABLE
from hf_sparse.checkpoint.manifest import Manifest
from hf_sparse.checkpoint.tensors import Tensors
from hf_sparse.formats import Stored
from hf_sparse.hosts.transformers.config import SparseConfig, saved_settings
from hf_sparse.nn.module import payload_name


def compressed_parts(config: Any) -> Iterator[tuple[str, Any]]:
    """The name and config of each."""
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            yield from [(name, part)] if saved_settings(part) else compressed_parts(part)


class Contents(NamedTuple):
    """What one of our own checkpoints holds."""

    stored: Tensors
    manifest: Manifest
    has_checksums: bool  # A dense model that saves a compressed part of itself writes none.


def contents_of(config: Any, manifest: Manifest, stored: Tensors) -> Contents:
    # With the table, we saved the whole, and a part's settings are left from saving that part.
    of_parts = {} if TABLE in stored else _manifest_of_parts(config, stored)
    return Contents(stored, of_parts or manifest, not of_parts)


def _manifest_of_parts(config: Any, keys: Collection[str]) -> Manifest:
    """With each part's weights under the names that they have among the files' `keys`."""
    whole: Manifest = {}
    for name, part in compressed_parts(config):
        own = SparseConfig.from_dict(saved_settings(part) or {}).manifest or {}
        stored = {key: entry for key, entry in own.items() if isinstance(entry, Stored)}
        # Guards carry each weight's own name, and payloads tell a compressed part from its twin.
        marks = [payload_name(key, entry.parts[0]) for key, entry in stored.items()]
        prefixes = {k.removesuffix(m) for m in marks[:4] for k in keys if k.endswith(f".{m}")}
        fitting = [p for p in prefixes if all(p + key in keys for key in stored)]
        if fitting:
            prefix = min(fitting, key=lambda p: (not p.startswith(name), len(p)))
            whole |= {prefix + key: entry for key, entry in own.items()}
    return whole
