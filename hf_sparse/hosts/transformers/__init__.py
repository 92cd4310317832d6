"""The hooks for Transformers. Importing this package registers all of them."""

from hf_sparse.hosts.transformers import conv1d, entry, experts, host, old_pickles, quantizer

__all__ = ["conv1d", "entry", "experts", "host", "old_pickles", "quantizer"]
