"""Bit packing, and the pieces that the formats' kernels share."""

from hf_sparse.bits.ops import packbits, segment_packbits, unpackbits

__all__ = ["packbits", "segment_packbits", "unpackbits"]
