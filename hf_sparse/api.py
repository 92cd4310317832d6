"""The public names. Importing them registers the quantization method with Transformers."""

from hf_sparse.bits import packbits, segment_packbits, unpackbits
from hf_sparse.errors import BackendError, CheckpointError, FormatError, SparseWarning
from hf_sparse.formats import CompressedTensor, compress
from hf_sparse.hosts.transformers import quantizer as _quantizer  # noqa: F401 (registers itself)
from hf_sparse.hosts.transformers.config import SparseConfig
from hf_sparse.hosts.transformers.load import load
from hf_sparse.model.prune import prune
from hf_sparse.model.report import report
from hf_sparse.nn.functional import linear
from hf_sparse.patterns import first_violation, make_mask, random_sparse
from hf_sparse.pruning.observers import NormObserver
from hf_sparse.pruning.perplexity import perplexity

__all__ = [
    "BackendError",
    "CheckpointError",
    "CompressedTensor",
    "FormatError",
    "NormObserver",
    "SparseConfig",
    "SparseWarning",
    "compress",
    "first_violation",
    "linear",
    "load",
    "make_mask",
    "packbits",
    "perplexity",
    "prune",
    "random_sparse",
    "report",
    "segment_packbits",
    "unpackbits",
]
