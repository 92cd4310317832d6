"""A very narrow or very wide matrix needs memory in proportion to what is stored."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_sparse.formats import FORMATS, compress, compress_quietly
from tests.support.tensors import assert_same_bits, normal

WEIGHTS = 1 << 16


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [leaf.nbytes for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.nbytes = max([self.nbytes, *sizes])
        return result


def half_zeros(cols):
    weight = normal((WEIGHTS // 4, 4))
    weight[:, 1:3] = 0
    return weight.view(-1, cols)


@pytest.mark.parametrize("backend", ["reference", "cpu"], indirect=True)
@pytest.mark.parametrize("format", FORMATS)
def test_a_narrow_matrix(format, backend, monkeypatch):
    monkeypatch.setattr("hf_sparse.bits.views._CHUNK_ELEMENTS", WEIGHTS // 2)
    weight = half_zeros(4 if "2:4" in format else 1)
    with LargestTensor() as largest:
        packed = compress_quietly(weight, format)
        assert_same_bits(packed.decompress(), weight)
    assert largest.nbytes <= max(packed.nbytes, 8 * (WEIGHTS + 256))  # That is an int64 for each.


@pytest.mark.parametrize("cols", [WEIGHTS, WEIGHTS // 4])
def test_a_wide_row_is_masked_in_pieces_with_the_same_bytes(cols, monkeypatch):
    weight = half_zeros(cols)[:, :-3]
    whole = compress(weight, "bitmask")
    monkeypatch.setattr("hf_sparse.bits.views._CHUNK_ELEMENTS", 1000)
    assert torch.equal(compress(weight, "bitmask").payloads["data"], whole.payloads["data"])


def test_auto_encodes_nothing_whose_rows_cost_more_than_dense():
    weight = half_zeros(1)
    with LargestTensor() as largest:
        assert compress(weight).format == "dense"
    assert largest.nbytes == weight.nbytes
