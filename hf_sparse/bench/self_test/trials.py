"""Runs one call many times against its right answer, since a race may show in only some runs."""

import time
from collections.abc import Callable

import torch

from hf_sparse.bench.timing import wait_for
from hf_sparse.bits.views import as_bits


class Wrong(Exception):
    """A result is not what it should be."""


class Skipped(Exception):
    """There is no such kernel here, for the reason given."""


def repeat(
    call: Callable[[], torch.Tensor], expected: torch.Tensor, repeats: int, what: str
) -> float:
    """Raises Wrong unless every run gives the bits of `expected`. Returns the shortest time."""
    times = []
    for run in range(1, repeats + 1):
        wait_for(expected.device)
        start = time.perf_counter()
        found = call()
        wait_for(expected.device)
        times.append(time.perf_counter() - start)
        compare(found, expected, f"{what}, run {run} of {repeats}")
        # The next run may get this memory, and must not find the answer in it.
        as_bits(found).fill_(0x55)
    return min(times)


def compare(found: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        raise Wrong(f"{what}: the result is {found.dtype}{list(found.shape)}")
    if not torch.equal(as_bits(found), as_bits(expected)):
        differs = as_bits(found) != as_bits(expected)
        first = torch.unravel_index(differs.flatten().byte().argmax(), differs.shape)
        raise Wrong(
            f"{what}: {int(differs.count_nonzero())} of {differs.numel()} values differ, the "
            f"first at {[int(place) for place in first]}"
        )
