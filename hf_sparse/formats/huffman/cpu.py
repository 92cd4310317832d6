"""`huffman` in numba."""

from hf_sparse.formats.huffman.cpu_decode import decode
from hf_sparse.formats.huffman.cpu_encode import encode

__all__ = ["decode", "encode"]
