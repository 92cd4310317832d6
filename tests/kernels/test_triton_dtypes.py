"""`huffman`'s Triton kernels for each pair of a matrix's dtype and the one that is stored."""

import dataclasses

import pytest
import torch

import hf_sparse
from hf_sparse.bits.views import as_bits, dtype_name
from hf_sparse.formats import FORMATS, first_use, known_answers, ops
from tests.support.marks import MAY_GROW
from tests.support.tensors import assert_same_bits, plan_of

pytestmark = [
    MAY_GROW,
    pytest.mark.gpu,
    pytest.mark.parametrize("backend", ["triton"], indirect=True),
]

HUFFMAN, BF16 = FORMATS["huffman"], torch.bfloat16


def pairs(dtypes):
    """Other tests have bf16 that is stored as bf16."""
    return [
        pytest.param(dtype, stored, id=f"{dtype_name(dtype)} as {dtype_name(stored)}")
        for dtype in dtypes
        for stored in first_use.stored_dtypes(HUFFMAN, dtype)
        if not dtype == stored == BF16
    ]


def compressed_as(stored, weight, format):
    packed = hf_sparse.compress(weight, format)
    assert FORMATS[format].stored_dtype(plan_of(packed)) == stored
    return packed


@pytest.mark.parametrize(("dtype", "stored"), pairs([torch.float32, torch.float16, BF16]))
def test_every_finite_value_is_widened_exactly(dtype, stored, device):
    """All the bytes in each place of a weight, so subnormals, -0.0 and the greatest are there."""
    values = torch.arange(256, dtype=torch.uint8).repeat(stored.itemsize, 4).T.contiguous()
    values[256:, 0] = torch.tensor([0, 1, 255]).repeat_interleave(256)
    narrow = values.view(stored).view(16, 64)
    fits = narrow.to(dtype).double() == narrow.double()
    weight = torch.where(fits, narrow.to(dtype), 0).to(device)
    assert_same_bits(compressed_as(stored, weight, "huffman").decompress(), weight)


@pytest.mark.parametrize(("dtype", "stored"), pairs(HUFFMAN.dtypes[:4]))
@pytest.mark.parametrize(
    ("format", "shape"),
    [
        ("huffman", (27, 48)),
        ("2:4+huffman", (24, 64)),
        pytest.param("huffman", (192, 1024), marks=pytest.mark.compiled),
    ],
    ids=str,
)
def test_whole_and_by_runs(format, shape, dtype, stored, device):
    """An odd number of groups leaves an fp16's signs unaligned, and ends them inside a word."""
    weight = known_answers.weights_to_decode(FORMATS[format], dtype, shape, 0, False, stored)
    weight = weight.to(device)
    packed = compressed_as(stored, weight, format)
    assert_same_bits(packed.decompress(), weight)
    experts = dataclasses.replace(packed, shape=torch.Size((3, shape[0] // 3, shape[1])))
    assert_same_bits(
        experts.select(torch.tensor([2], device=device)),
        as_bits(weight).view(experts.shape)[2:].view(dtype),
    )


def test_a_ragged_fp16_takes_a_large_batch_in_lower_tiles(device):
    weight = known_answers.weights_to_multiply(HUFFMAN, torch.float16, (11, 96), 0)
    x, packed = (
        known_answers.inputs(13, 96, weight.dtype, 0),
        hf_sparse.compress(weight.to(device), "huffman"),
    )
    found = hf_sparse.linear(x.to(device), packed, matmul="fused")
    assert torch.equal(found.cpu(), known_answers.product(x, weight))


@pytest.mark.parametrize(("dtype", "stored"), pairs(HUFFMAN.fused_dtypes))
@pytest.mark.parametrize("format", ["huffman", "2:4+huffman"])
@pytest.mark.parametrize(
    ("batch", "shape"), [(2, (21, 96)), pytest.param(32, (48, 2048), marks=pytest.mark.compiled)]
)
def test_products(batch, shape, format, dtype, stored, device):
    """The last input reads the escapes."""
    weight = known_answers.weights_to_multiply(FORMATS[format], dtype, shape, 0, True, stored)
    packed = compressed_as(stored, weight.to(device), format)
    x = known_answers.inputs(batch, shape[1], dtype, 0)
    found = hf_sparse.linear(x.to(device), packed, matmul="fused")
    assert torch.equal(found.cpu(), known_answers.product(x, weight))
    experts, chosen = weight.unflatten(0, (3, -1)), torch.tensor([0, 2])
    args = packed.ordered_payloads(), format, x[-2:].to(device), chosen.to(device), experts.shape
    expected = known_answers.chosen_product(x[-2:], experts, chosen)
    assert torch.equal(ops.multiply_chosen(*args).cpu(), expected)
