"""Lossless storage formats for weights, each with a kernel for every backend."""

from hf_sparse.formats.base import Spec
from hf_sparse.formats.table import AUTO, DENSE, FORMATS, check_format_name
from hf_sparse.formats.tensor import CompressedTensor, compress, try_compress

__all__ = [
    "AUTO",
    "DENSE",
    "FORMATS",
    "CompressedTensor",
    "Spec",
    "check_format_name",
    "compress",
    "try_compress",
]
