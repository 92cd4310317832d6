"""What only the Triton kernels have: their tiles, their scans and their compiled variants."""

import pytest
import torch

import hf_sparse
from hf_sparse.bits.views import Spec, as_bits
from hf_sparse.formats import FORMATS
from hf_sparse.formats.huffman import layout
from tests.tensors import assert_same_bits, fitted, normal

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("backend", ["triton"], indirect=True),
]


def plan_of(packed):
    matrix = Spec(packed.dtype, tuple(packed.shape))
    return FORMATS[packed.format].plan(matrix, packed.ordered_payloads())


def with_exponents(weight, exponents):
    return (as_bits(weight) & ~0x7F80 | exponents.short() << 7).view(torch.bfloat16)


def tiered(shape, last_bits):
    """Normal weights, but row 1 is all in the last tier, row 2 all in the second, and 3 is zeros.

    With four last bits a few weights escape. With eight, too many would.
    """
    weight, cols = normal(shape), shape[1]
    weight[1] = with_exponents(weight[1], 100 + torch.arange(cols) % (4 if last_bits == 4 else 16))
    weight[2], weight[3] = with_exponents(weight[2], 117 + torch.arange(cols) % 2), 0
    rare = weight[4:].view(-1)[:: 997 if last_bits == 4 else 23]
    rare.copy_(with_exponents(rare, torch.randint(40, 100, rare.shape)))
    return weight


def assert_every_kernel_reads(packed, weight):
    rows, cols = weight.shape
    assert_same_bits(packed.decompress(), weight)
    index = torch.tensor([rows - 1, 1, 2, 4], device=weight.device)
    assert_same_bits(packed.select(index), weight[index])
    # A one-hot input gives a column exactly, and the last ones follow all the other fields.
    columns = torch.linspace(0, cols - 1, 8, device=weight.device).long()
    one_hot = torch.nn.functional.one_hot(columns, cols).to(weight.dtype)
    assert torch.equal(hf_sparse.linear(one_hot, packed, matmul="fused"), weight.T[columns])


@pytest.mark.parametrize("last_bits", [4, 8])
@pytest.mark.parametrize("shape", [(64, 512), (37, 592), (35, 1291)], ids=str)
def test_huffman_with_rows_of_nothing_but_threes(shape, last_bits, device):
    """Whole tiles, ragged ones, and padded rows whose splits start between entries of the index."""
    weight = tiered(shape, last_bits).to(device)
    packed = hf_sparse.compress(weight, "huffman")
    plan = plan_of(packed)
    sections = plan.views(packed.ordered_payloads())
    assert layout.last_bits_of(plan) == last_bits
    assert (sections["first"][1:3, :-1] == -1).all()
    assert (sections["escape_starts"][-1] > 0) == (last_bits == 4)
    assert_every_kernel_reads(packed, weight)


@pytest.mark.parametrize("last_bits", [4, 8])
def test_seven_raw_bits_whole_and_by_runs(last_bits, device):
    """The last run of eight weights ends with the payload."""
    weight = normal((24, 512)).abs().clamp(min=0.02) * torch.randn(24, 512).sign().bfloat16()
    rare = weight.view(-1)[:: 997 if last_bits == 4 else 23]
    rare.copy_(with_exponents(rare, torch.randint(40, 100, rare.shape)))
    weight[5, 7] = 3.0  # Its exponent's top bit makes it an escape.
    weight = fitted("2:4", weight).to(device)
    packed = hf_sparse.compress(weight, "2:4+huffman")
    assert (packed.payloads["data"].shape[1], packed.payloads["raw"].shape) == (last_bits, (24, 56))
    assert_same_bits(packed.decompress(), weight)
    index = torch.tensor([23, 5], device=device)
    assert_same_bits(packed.select(index), weight[index])
