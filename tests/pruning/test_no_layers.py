import pytest
import torch

import hf_sparse


def test_a_model_without_weights_is_left_alone_with_a_warning():
    with pytest.warns(hf_sparse.SparseWarning, match="nothing was pruned"):
        report = hf_sparse.prune(torch.nn.ReLU(), "wanda", 0.5, [torch.ones(2, 4)], progress=False)
    assert not report.pruned
