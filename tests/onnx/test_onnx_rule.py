"""The NumPy 2:4 rule is the one that the rest of hf_sparse has."""

import pytest
import torch

from hf_sparse.bits.views import as_bits
from hf_sparse.pruning.magnitude import prune_by_magnitude
from tests.support.tensors import any_bits

pytest.importorskip("onnx")

from hf_sparse.onnx import two_four


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("axis", range(3))
def test_the_same_weights_stay_among_ties_and_nans(dtype, axis):
    tensor = any_bits((8, 12, 16), dtype)
    tensor[::2] = torch.randint(-2, 3, (4, 12, 16)) * -1.0
    tensor[1, :3, :5] = float("nan")
    unsigned = f"u{dtype.itemsize}"
    expected = prune_by_magnitude(tensor.movedim(axis, -1), "2:4").movedim(-1, axis)
    found = two_four.prune(as_bits(tensor).numpy().view(unsigned), axis)
    assert (found == as_bits(expected).numpy().view(unsigned)).all()
