import heapq
import itertools

import numpy as np
import pytest
import torch
from hf_sparse.bits.prefix_codes import limited_lengths

from hf_sparse import FormatError, compress
from hf_sparse.formats.huffman import code
from hf_sparse.formats.huffman.layout import PER_TILE
from hf_sparse.kernels.segments import segment_starts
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
        lengths = limited_lengths(counts, limit)
        assert counts @ lengths == best and lengths.max() <= limit
        assert (2.0**-lengths).sum() == 1
    assert counts @ limited_lengths(counts, 8) == unlimited_cost(counts.tolist())


def test_stored_bytes_of_a_worked_example():
    # Exponents 127, 127, 128, 126 are the symbols BF, BF, 40, 3F, with the codes 0, 0, 11, 10.
    packed = compress(torch.tensor([[1.0, -1.5, 2.0, 0.5]], dtype=torch.bfloat16), "huffman")
    assert packed.payloads["raw"].view(torch.uint8).tolist() == [[0x00, 0xC0] + [0x00] * 6]
    assert packed.payloads["codes"][0] == 0b001110 << 58
    table = packed.payloads["table"].view(torch.uint16).tolist()
    assert table == [0xBF01] * 64 + [0x3F02] * 32 + [0x4002] * 32


def test_a_few_rare_exponents_escape_and_cost_little(device):
    tensor = normal((300, 384))
    usual = compress(tensor.to(device), "huffman").nbytes
    tensor[7, :256] = (torch.arange(256) << 7).to(torch.int16).view(torch.bfloat16)
    packed = compress(tensor.to(device), "huffman")
    assert code.limit_of(packed.payloads["table"]) == code.USUAL_LIMIT
    assert packed.nbytes < usual + 9 * 256
    assert_same_bits(packed.decompress(), tensor)


def test_noise_gets_longer_codes_and_hardly_grows():
    packed = compress(any_bits((256, 256), torch.bfloat16), "huffman")
    assert code.limit_of(packed.payloads["table"]) == code.LONGEST_LIMIT
    assert 8 * packed.nbytes / 256**2 < 16.2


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
    starts = segment_starts(parts["offsets"], parts["bases"], PER_TILE)
    parts["codes"][: starts[row, 0] // 64] = 0
    parts["codes"][starts[row + 1, 0] // 64 + 1 :] = 0
    parts["raw"][:row], parts["raw"][row + 1 :] = 0, 0
    decoded = packed.to(device).decompress()
    assert_same_bits(decoded[row], tensor[row])
    assert not torch.equal(decoded[row - 1].cpu(), tensor[row - 1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_floats_are_refused_and_never_cast(dtype):
    with pytest.raises(FormatError, match="dtype=torch.bfloat16, which rounds"):
        compress(normal((4, 4), dtype), "huffman")
