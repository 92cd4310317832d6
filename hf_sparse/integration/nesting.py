"""A dense model may be saved with a compressed one inside. Only that part's config then says so."""

from collections.abc import Collection, Iterator
from typing import Any

from hf_sparse.formats import Stored
from hf_sparse.integration.checksums import TABLE
from hf_sparse.integration.config import SparseConfig, saved_settings
from hf_sparse.integration.manifest import Manifest


def compressed_parts(config: Any) -> Iterator[tuple[str, Any]]:
    """The name and config of each."""
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            yield from [(name, part)] if saved_settings(part) else compressed_parts(part)


def whole_manifest(config: Any, manifest: Manifest, keys: Collection[str]) -> Manifest:
    """With each part's weights under the names that they have among the files' `keys`."""
    if TABLE in keys:  # We saved the whole. A part's settings are left from saving that part.
        return manifest
    whole: Manifest = {}
    for name, part in compressed_parts(config):
        own = SparseConfig.from_dict(saved_settings(part) or {}).manifest or {}
        stored = [key for key, entry in own.items() if isinstance(entry, Stored)]
        # Guards carry each weight's own name, and payloads tell a compressed part from its twin.
        marks = [
            f"{key}_{entry.parts[0]}" for key, entry in own.items() if isinstance(entry, Stored)
        ]
        prefixes = {k.removesuffix(m) for m in marks[:4] for k in keys if k.endswith(f".{m}")}
        fitting = [p for p in prefixes if all(p + key in keys for key in stored)]
        if fitting:
            prefix = min(fitting, key=lambda p: (not p.startswith(name), len(p)))
            whole |= {prefix + key: entry for key, entry in own.items()}
    return whole or manifest
