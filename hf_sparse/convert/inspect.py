"""`hf-sparse inspect`: a report on a checkpoint from its headers, without loading the model."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hf_sparse.bits.views import dtype_name
from hf_sparse.checkpoint.config_guard import WEIGHTS_KEY
from hf_sparse.checkpoint.contents import Contents
from hf_sparse.checkpoint.location import INDEX_NAME, PICKLE_NAMES, WEIGHTS_NAME
from hf_sparse.checkpoint.manifest import Dense
from hf_sparse.checkpoint.reader import open_dense, open_tensors
from hf_sparse.checkpoint.record import Record
from hf_sparse.checkpoint.tensors import Lazy, Tensors
from hf_sparse.convert.original import Original
from hf_sparse.convert.reading import read_original
from hf_sparse.convert.source import Source
from hf_sparse.formats import DENSE
from hf_sparse.model.report import LayerReport, Report, sparsity_of

if TYPE_CHECKING:
    from hf_sparse.hosts.transformers.outline import Outline


def inspect(source: Source, count_zeros: bool = False) -> Report:
    """Only our own checkpoints record their sparsity. `count_zeros` reads the others' weights.

    A Transformers folder is described by its model's weights, and anything else by all its files.
    """
    if source.foreign:
        return _by_tensor(source.checkpoint.tensors, count_zeros)
    if not _has_main_weights(source):
        return report_on_files(read_original(source), count_zeros)
    if not source.needs_class and not source.settings:
        return _by_tensor(open_dense(source.location.weight_files(pickles=True)), count_zeros)
    from hf_sparse.hosts.transformers.survey import survey  # It imports Transformers.

    try:
        outline = source.checkpoint.outline
    except Exception:  # A model's code may raise anything, and files with records do not need it.
        if source.needs_class:
            raise
        return _on_main_files(source, None)
    contents = source.checkpoint.contents
    assert contents is not None
    return survey(outline, contents, checks_config=True) or _on_main_files(source, None)


def report_on_written(result: Path, original: Original, outline: "Outline | None") -> Report:
    """What `inspect` gives for a result of `compress`, whose class is `outline`, if it has one."""
    source, main = Source(str(result)), original.main_group("")
    if main is None or main.repeated:
        return report_on_files(read_original(source))
    return _on_main_files(source, outline)


def _has_main_weights(source: Source) -> bool:
    if not source.is_model or source.needs_class or source.config.get(WEIGHTS_KEY):
        return source.is_model
    return any(map(source.location.file, (WEIGHTS_NAME, INDEX_NAME, *PICKLE_NAMES)))


def _on_main_files(source: Source, outline: "Outline | None") -> Report:
    stored = open_tensors(source.location.weight_files())
    if (contents := Contents.recorded(stored)) is None:
        return _by_tensor(stored)
    if outline is not None:
        from hf_sparse.hosts.transformers.survey import survey

        if sizes := survey(outline, contents, checks_config=False):
            return sizes
    return _by_tensor(contents.source_tensors(verifies=False), records=contents.records)


def report_on_files(
    original: Original, count_zeros: bool = False, as_dense: bool = False
) -> Report:
    """With `as_dense`, it describes the files that decompressing gives."""
    main = original.main_group("")
    groups, layers, other_nbytes = [main] if main else original.groups, list[LayerReport](), 0
    for group in groups:
        tensors, records = group.tensors, [f.record for f in group.files.values() if f.record]
        if as_dense:
            tensors, records = {key: Lazy(t.spec, t.read) for key, t in tensors.items()}, []
        prefix = f"{group.folder}{group.name}: " if len(groups) > 1 else ""
        own = _by_tensor(tensors, count_zeros, records, prefix)
        layers, other_nbytes = [*layers, *own.layers], other_nbytes + own.other_nbytes
    return Report(tuple(layers), other_nbytes)


def _by_tensor(
    tensors: Tensors, count_zeros: bool = False, records: Sequence[Record] = (), prefix: str = ""
) -> Report:
    counts: Mapping[str, int | None] = {
        key: row.nonzeros for record in records for key, row in record.checksums.items()
    }
    entries = (item for record in records for item in record.manifest.items())
    reasons = {key: entry.reason for key, entry in entries if isinstance(entry, Dense)}
    layers, other_nbytes = [], 0
    for key in sorted(tensors, key=_in_natural_order):
        lazy = tensors[key]
        (dtype, shape), weights = lazy.spec, math.prod(lazy.spec.shape)
        nbytes = lazy.spec.nbytes if lazy.stored_nbytes is None else lazy.stored_nbytes
        is_mask = key.endswith(".bias") and not lazy.format  # GPT-2's is one.
        if len(shape) < 2 or not weights or is_mask:
            other_nbytes += nbytes
            continue
        if (count := counts.get(key)) is not None:
            sparsity: float | None = 1 - count / weights
        else:
            sparsity = sparsity_of(lazy.read()) if count_zeros else None
        name, format = prefix + key.removesuffix(".weight"), lazy.format or DENSE
        note = "8-bit, with scales" if lazy.read_quantized else reasons.get(key, "")
        sizes = sparsity, nbytes, lazy.spec.nbytes
        layers.append(LayerReport(name, format, shape, dtype_name(dtype), *sizes, note))
    return Report(tuple(layers), other_nbytes)


def _in_natural_order(key: str) -> list[tuple[int, str]]:
    """Layer 2 comes before layer 10."""
    return [
        (len(part), part) if re.fullmatch(r"\d+", part) else (1000, part) for part in key.split(".")
    ]
