"""Sparsity patterns: unstructured, N:M and square blocks. Rows run along a tensor's last axis."""

from hf_sparse.patterns.kinds import Blocks, Groups, Pattern, Unstructured, Violation
from hf_sparse.patterns.parsing import Sparsity, parse_sparsity
from hf_sparse.patterns.tensors import first_violation, make_mask, random_sparse

__all__ = [
    "Blocks",
    "Groups",
    "Pattern",
    "Sparsity",
    "Unstructured",
    "Violation",
    "first_violation",
    "make_mask",
    "parse_sparsity",
    "random_sparse",
]
