import pytest
import torch

from hf_sparse.pruning.magnitude import prune_by_magnitude
from tests.support.models import prune_like
from tests.support.tensors import assert_same_bits


@pytest.mark.parametrize("sparsity", [0.0, 0.1, 0.5, 0.99, "2:4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("levels", [3, 10000])
def test_equals_a_stable_sort_with_or_without_ties(sparsity, dtype, levels, monkeypatch):
    monkeypatch.setattr("hf_sparse.bits.views._CHUNK_ELEMENTS", 100)
    layer = torch.nn.Linear(24, 17, dtype=dtype)
    layer.weight.data = (torch.randint(-levels, levels, (17, 24)) / levels).to(dtype)
    original = layer.weight.data.clone()
    pruned = prune_by_magnitude(layer.weight.data, sparsity)
    assert_same_bits(layer.weight, original)
    assert_same_bits(pruned, prune_like(layer, [""], sparsity).weight)
