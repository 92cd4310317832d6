"""The public names, for type checkers. At run time `__init__.py` loads each on its first use."""

from hf_sparse.bits import packbits, segment_packbits, unpackbits
from hf_sparse.convert.load_file import load_file
from hf_sparse.errors import BackendError, CheckpointError, FormatError, SparseWarning
from hf_sparse.formats import CompressedTensor, compress
from hf_sparse.hosts.transformers.config import SparseConfig
from hf_sparse.hosts.transformers.load import load
from hf_sparse.model.compress import compress_model
from hf_sparse.model.files import load_model, save_model
from hf_sparse.model.keep_sparsity import keep_sparsity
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
    "compress_model",
    "first_violation",
    "keep_sparsity",
    "linear",
    "load",
    "load_file",
    "load_model",
    "make_mask",
    "packbits",
    "perplexity",
    "prune",
    "random_sparse",
    "report",
    "save_model",
    "segment_packbits",
    "unpackbits",
]
