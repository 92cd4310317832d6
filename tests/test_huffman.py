import heapq
import itertools

import numpy as np
import pytest
import torch

from hf_sparse import FormatError, compress
from hf_sparse.bits.segments import segment_starts, segments_per_tile
from hf_sparse.formats.huffman import code
from tests.tensors import any_bits, assert_same_bits, normal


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
        lengths = code.limited_lengths(counts, limit)
        assert counts @ lengths == best and lengths.max() <= limit
        assert (2.0**-lengths).sum() == 1
    assert counts @ code.limited_lengths(counts, 8) == unlimited_cost(counts.tolist())


def test_stored_bytes_of_a_worked_example():
    # Exponents 127, 127, 128, 126 are the symbols BF, BF, 40, 3F, with the codes 0, 0, 11, 10.
    packed = compress(torch.tensor([[1.0, -1.5, 2.0, 0.5]], dtype=torch.bfloat16), "huffman")
    assert packed.payloads["raw"].view(torch.uint8).tolist() == [[0x00, 0xC0, 0x00, 0x00]]
    assert packed.payloads["codes"][0] == 0b001110 << 26
    table = packed.payloads["table"].view(torch.uint16).tolist()
    assert table[:32] == [0xBF01] * 16 + [0x3F02] * 8 + [0x4002] * 8
    assert table[-1] == 224


def test_look_ups_for_normal_weights_stay_in_one_cache_line():
    table = compress(normal((1024, 1024)), "huffman").payloads["table"]
    assert code.limit_of(table) == code.SHORT_LIMIT
    assert not table[64:-1].any()


def test_many_rare_exponents_get_long_codes_and_still_compress(device):
    tensor = normal((300, 384))
    tensor[7, :256] = (torch.arange(256) << 7).to(torch.int16).view(torch.bfloat16)
    tensor[100:104] = any_bits((4, 384), torch.bfloat16)  # Whole segments of the longest codes.
    packed = compress(tensor.to(device), "huffman")
    assert code.limit_of(packed.payloads["table"]) == code.LONG_LIMIT
    assert 8 * packed.nbytes / tensor.numel() < 11.7
    assert_same_bits(packed.decompress(), tensor)


def test_offsets_above_32767_are_unsigned(device):
    tensor = any_bits((40, 256), torch.bfloat16)
    packed = compress(tensor.to(device), "huffman")
    assert packed.payloads["offsets"].min() < 0
    assert_same_bits(packed.decompress(), tensor)


@pytest.mark.parametrize(
    "backend", ["reference", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)
def test_a_row_decodes_without_the_others(device):
    tensor, row = normal((9, 300)), 4
    packed = compress(tensor, "huffman")
    parts = packed.payloads
    starts = segment_starts(parts["offsets"], parts["bases"], segments_per_tile(code.SHORT_LIMIT))
    parts["codes"][: starts[row, 0] // 32] = -1
    parts["codes"][starts[row + 1, 0] // 32 + 1 :] = -1
    parts["raw"][:row], parts["raw"][row + 1 :] = 0, 0
    decoded = packed.to(device).decompress()
    assert_same_bits(decoded[row], tensor[row])
    assert not torch.equal(decoded[row - 1].cpu(), tensor[row - 1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_floats_are_refused_and_never_cast(dtype):
    with pytest.raises(FormatError, match="dtype=torch.bfloat16, which rounds"):
        compress(normal((4, 4), dtype), "huffman")
