"""The binary Huffman codes that DFloat11's files are written with."""

import heapq
import itertools

import numpy as np
import pytest

from hf_sparse.interop.dfloat11.prefix_codes import limited_lengths


def unlimited_cost(counts):
    heap, cost = sorted(counts), 0
    while len(heap) > 1:
        merged = heapq.heappop(heap) + heapq.heappop(heap)
        heapq.heappush(heap, merged)
        cost += merged
    return cost


@pytest.mark.parametrize("seed", range(20))
def test_lengths_are_optimal_among_all_codes_within_the_limit(seed):
    counts = (2.0 ** np.random.default_rng(seed).uniform(0, 12, 6)).astype(np.int64)
    for limit in (3, 4):
        choices = itertools.product(range(1, limit + 1), repeat=len(counts))
        best = min(counts @ c for c in choices if sum(2.0**-length for length in c) <= 1)
        lengths = limited_lengths(counts, limit)
        assert counts @ lengths == best and lengths.max() <= limit
        assert (2.0**-lengths).sum() == 1
    assert counts @ limited_lengths(counts, 8) == unlimited_cost(counts.tolist())
