"""Lossless storage formats for weights, each with a kernel for every backend."""

from hf_sparse.formats.base import Spec
from hf_sparse.formats.scaling import CODE_DTYPES, SCALE_DTYPES, SCALING_PARTS, Quantized, Scaling
from hf_sparse.formats.stored import Stored
from hf_sparse.formats.table import AUTO, DENSE, FORMATS, LAYOUTS, check_format_name
from hf_sparse.formats.tensor import CompressedTensor, compress, compress_quantized, try_compress

__all__ = [
    "AUTO",
    "CODE_DTYPES",
    "DENSE",
    "FORMATS",
    "LAYOUTS",
    "SCALE_DTYPES",
    "SCALING_PARTS",
    "CompressedTensor",
    "Quantized",
    "Scaling",
    "Spec",
    "Stored",
    "check_format_name",
    "compress",
    "compress_quantized",
    "try_compress",
]
