"""Compares a compressed checkpoint with its original, one tensor at a time."""

from collections.abc import Collection, Iterator

import torch
from tqdm import tqdm

from hf_sparse.bits.views import as_bits, holds_exactly, is_nonzero, matrix_shape, row_chunks
from hf_sparse.checkpoint.tensors import Lazy
from hf_sparse.formats import CURRENT
from hf_sparse.hosts.transformers.conversions import saved_tensors
from hf_sparse.hosts.transformers.pretrained import Checkpoint
from hf_sparse.hosts.transformers.ties import tied_groups
from hf_sparse.interop.compressed_tensors.settings import Settings


def differences(
    copy: Checkpoint,
    original: Checkpoint,
    cast: torch.dtype | None,
    zeroed: Collection[str] = (),
    refitted: Collection[str] = (),
) -> Iterator[tuple[str, str]]:
    """Each tensor that differs, and how. A `zeroed` weight may have new zeros, and a `refitted`
    one any values."""
    outline = copy.outline
    groups = tied_groups(outline.model)
    # Both by the copy's class, since the original's config may name none.
    ours, theirs = (saved_tensors(side.tensors, outline) for side in (copy, original))

    def is_among(name: str, weights: Collection[str]) -> bool:
        own_name = outline.own_name(name)  # None for a tensor that the model fuses or splits.
        return own_name in weights if own_name else bool(weights)

    for name in tqdm(sorted({*ours, *theirs}), desc="Comparing"):
        names = [name, *map(outline.saved_name, groups.get(outline.renamed(name), ()))]
        found, expected = (
            next((side[n] for n in names if n in side), None) for side in (ours, theirs)
        )
        if found is None or expected is None:
            if found is None or not outline.may_be_missing(outline.renamed(name)):
                yield name, "only one of the models has it"
        elif found.spec.shape != expected.spec.shape:
            yield name, f"shape {list(found.spec.shape)}, not {list(expected.spec.shape)}"
        elif not _is_comparable(found.spec.dtype, expected.spec.dtype, cast):
            yield name, f"dtype {found.spec.dtype}, not {expected.spec.dtype}"
        elif not is_among(name, refitted):
            keeps_sign = not isinstance(copy.foreign, Settings) and (
                found.format not in CURRENT or CURRENT[found.format].keeps_negative_zero
            )
            if count := _count_different(found, expected, keeps_sign, is_among(name, zeroed)):
                yield name, f"{count} of {torch.Size(found.spec.shape).numel()} values differ"


def _is_comparable(found: torch.dtype, expected: torch.dtype, cast: torch.dtype | None) -> bool:
    """Models widen some tensors of their own accord, which loses nothing."""
    return found == cast or holds_exactly(found, expected)


def _count_different(found: Lazy, expected: Lazy, keeps_sign: bool, may_be_pruned: bool) -> int:
    ours, theirs = (
        lazy.read().reshape(matrix_shape(lazy.spec.shape)) for lazy in (found, expected)
    )
    count = 0
    for rows in row_chunks(ours):
        own, wanted = ours[rows], theirs[rows].to(ours.dtype)
        if torch.equal(as_bits(own), as_bits(wanted)):
            continue
        differs = as_bits(own) != as_bits(wanted)
        if may_be_pruned:
            differs &= is_nonzero(own)
        elif not keeps_sign:
            differs &= is_nonzero(own) | is_nonzero(wanted)
        count += int(differs.count_nonzero())
    return count
