"""Dense layers and their compressed copies."""

import copy

import torch
from transformers.pytorch_utils import Conv1D

import hf_sparse
from hf_sparse.nn.slots import Slot
from tests.support.tensors import fitted, normal

KINDS = ["linear", "linear without bias", "conv1d"]


def twins(kind="linear", format="huffman", device="cpu", matmul="exact"):
    """Returns a dense layer of 48 inputs and 20 outputs, and its compressed copy."""
    matrix = fitted(format, normal((20, 48)))
    dense = Conv1D(20, 48) if kind == "conv1d" else torch.nn.Linear(48, 20, bias=kind == "linear")
    dense.weight.data = matrix.t().contiguous() if kind == "conv1d" else matrix
    if dense.bias is not None:
        dense.bias.data = normal((20,))
    layer = copy.deepcopy(dense.to(device))
    Slot(layer).compress(hf_sparse.compress(matrix.to(device), format), torch.bfloat16, matmul)
    return dense, layer
