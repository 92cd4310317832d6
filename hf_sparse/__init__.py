"""Run Transformers models from losslessly compressed or sparse weights.

Importing this package registers the quantization method "hf_sparse" with Transformers.
"""

from hf_sparse.bits import packbits, segment_packbits, unpackbits
from hf_sparse.errors import BackendError, CheckpointError, FormatError, SparseWarning
from hf_sparse.formats import CompressedTensor, compress
from hf_sparse.integration import quantizer as _quantizer  # noqa: F401 (registers itself)
from hf_sparse.integration.config import SparseConfig
from hf_sparse.integration.loading import load
from hf_sparse.integration.report import report
from hf_sparse.nn.functional import linear

__all__ = [
    "BackendError",
    "CheckpointError",
    "CompressedTensor",
    "FormatError",
    "SparseConfig",
    "SparseWarning",
    "compress",
    "linear",
    "load",
    "packbits",
    "report",
    "segment_packbits",
    "unpackbits",
]
