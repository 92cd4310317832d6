"""A checksum for each saved weight, over its description and its bytes. See docs/checkpoints.md."""

import json
import zlib
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from hf_sparse import limits
from hf_sparse.bits.views import count_nonzero
from hf_sparse.checkpoint.manifest import Manifest, entry_to_json
from hf_sparse.checkpoint.tensors import Tensors
from hf_sparse.errors import REMEDY, CheckpointError
from hf_sparse.formats import Spec, Stored
from hf_sparse.nn.module import payload_name

try:  # The same checksum, several times faster.
    from zlib_ng.zlib_ng import crc32
except ImportError:
    from zlib import crc32

TABLE = "hf_sparse.checksums"

Read = Callable[[str], torch.Tensor]


class Row(NamedTuple):
    checksum: int
    nonzeros: int | None  # Of a matrix, so that `inspect` need not read it.


def _groups(keys: Collection[str], manifest: Manifest) -> dict[str, list[str]]:
    """Each weight's tensors: a dense one, or a guard and any payloads."""
    groups = {key: [key] for key in keys if key != TABLE}
    for name, entry in manifest.items():
        if isinstance(entry, Stored) and name in groups:
            names = (payload_name(name, part) for part in entry.parts)
            groups[name] += [key for key in names if groups.pop(key, None)]
    return groups


def _checksum(name: str, entry: object, tensors: Mapping[str, torch.Tensor]) -> int:
    described = entry_to_json(entry) if isinstance(entry, Stored) else None
    checksum = crc32(json.dumps([name, described], sort_keys=True).encode())
    for key, tensor in tensors.items():
        checksum = crc32(f"{key} {Spec(tensor.dtype, tuple(tensor.shape))}".encode(), checksum)
        if tensor.numel():
            data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
            checksum = crc32(data.numpy().data, checksum)
    return checksum


def make_table(keys: Collection[str], read: Read, manifest: Manifest) -> torch.Tensor:
    rows = {}
    for name, own in sorted(_groups(keys, manifest).items()):
        entry, tensors = manifest.get(name), {key: read(key) for key in own}
        weight = tensors[name]
        if isinstance(entry, Stored) and len(own) > 1:
            payloads = {part: tensors.get(payload_name(name, part)) for part in entry.parts}
            weight = entry.holding(payloads).decompress()  # type: ignore[arg-type]
        is_counted = weight.dim() > 1 and weight.is_floating_point()
        nonzeros = count_nonzero(weight.detach()) if is_counted else None
        rows[name] = Row(_checksum(name, entry, tensors), nonzeros)
    return pack_table(rows)


def pack_table(rows: Mapping[str, Row]) -> torch.Tensor:
    text = json.dumps(rows, separators=(",", ":")).encode()
    return torch.frombuffer(bytearray(zlib.compress(text, 9)), dtype=torch.uint8)


def read_table(stored: Tensors) -> dict[str, Row]:
    if TABLE not in stored:
        file = next((lazy.file for lazy in stored.values()), "The checkpoint")
        raise CheckpointError(f"{file} lacks {TABLE}. {REMEDY}")
    try:
        packed, inflater = stored[TABLE].read().numpy().tobytes(), zlib.decompressobj()
        text = inflater.decompress(packed, limits.JSON_BYTES)
        if not inflater.eof or inflater.unused_data:
            raise ValueError("it does not end where it should")
        rows = {name: Row(*row) for name, row in json.loads(text).items()}
        if not all(isinstance(row.nonzeros, int | None) for row in rows.values()):
            raise TypeError("a count is no number")
        return rows
    except (AttributeError, TypeError, ValueError, RecursionError, zlib.error) as error:
        raise CheckpointError(f"{TABLE} in {stored[TABLE].file} is damaged. {REMEDY}") from error


def check_listed(stored: Tensors, manifest: Manifest) -> dict[str, Row]:
    """Raises unless the files hold exactly the weights that were saved. Reads none of them."""
    rows, groups = read_table(stored), _groups(stored, manifest)
    if missing := sorted(rows.keys() - groups.keys()):
        raise CheckpointError(f"{stored[TABLE].file} lists {missing[0]}, which is gone. {REMEDY}")
    if added := sorted(groups.keys() - rows.keys()):
        raise CheckpointError(f"{added[0]} in {stored[added[0]].file} has no checksum. {REMEDY}")
    return rows


def verify(stored: Tensors, manifest: Manifest) -> None:
    rows, groups = check_listed(stored, manifest), _groups(stored, manifest)

    def is_whole(name: str) -> bool:
        tensors = {key: stored[key].read() for key in groups[name]}
        return _checksum(name, manifest.get(name), tensors) == rows[name].checksum

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        damaged = [
            name for name, whole in zip(rows, pool.map(is_whole, rows), strict=True) if not whole
        ]
    if damaged:
        files = ", ".join(dict.fromkeys(stored[key].file for key in groups[damaged[0]]))
        more = f", and so do {len(damaged) - 1} more" if len(damaged) > 1 else ""
        raise CheckpointError(f"{damaged[0]} in {files} fails its checksum{more}. {REMEDY}")
