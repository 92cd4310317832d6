"""Bit packing, and tensors seen as bits."""

from hf_sparse.bits.ops import packbits, segment_packbits, unpackbits

__all__ = ["packbits", "segment_packbits", "unpackbits"]
