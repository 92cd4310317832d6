"""Lossless storage formats for weights, each with a kernel for every backend."""

from hf_sparse.bits.views import Spec
from hf_sparse.formats.growth import Growth
from hf_sparse.formats.scaling import CODE_DTYPES, SCALE_DTYPES, Quantized, Scaling
from hf_sparse.formats.stored import Stored
from hf_sparse.formats.table import AUTO, CURRENT, DENSE, FORMATS, LAYOUTS, PARTS, check_format_name
from hf_sparse.formats.tensor import (
    CompressedTensor,
    compress,
    compress_quantized,
    compress_quietly,
    try_compress,
)
from hf_sparse.formats.upgrading import upgrade

__all__ = [
    "AUTO",
    "CODE_DTYPES",
    "CURRENT",
    "DENSE",
    "FORMATS",
    "LAYOUTS",
    "PARTS",
    "SCALE_DTYPES",
    "CompressedTensor",
    "Growth",
    "Quantized",
    "Scaling",
    "Spec",
    "Stored",
    "check_format_name",
    "compress",
    "compress_quantized",
    "compress_quietly",
    "try_compress",
    "upgrade",
]
