"""Run Transformers models from losslessly compressed or sparse weights.

Importing this package registers the quantization method "hf_sparse" with Transformers. The public
names load on first use, so that the command starts quickly and the core runs without Transformers.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from hf_sparse.registration import register

__version__ = "0.1.0"

_MODULES = {
    "BackendError": "errors",
    "CheckpointError": "errors",
    "CompressedTensor": "formats",
    "FormatError": "errors",
    "NormObserver": "pruning.observers",
    "SparseConfig": "hosts.transformers.config",
    "SparseWarning": "errors",
    "compress": "formats",
    "compress_model": "model.compress",
    "first_violation": "patterns",
    "keep_sparsity": "model.keep_sparsity",
    "linear": "nn.functional",
    "load": "hosts.transformers.load",
    "load_file": "convert.load_file",
    "load_model": "model.files",
    "make_mask": "patterns",
    "packbits": "bits",
    "perplexity": "pruning.perplexity",
    "prune": "model.prune",
    "random_sparse": "patterns",
    "report": "model.report",
    "save_model": "model.files",
    "segment_packbits": "bits",
    "unpackbits": "bits",
}

if TYPE_CHECKING:
    from hf_sparse.api import *  # noqa: F403
else:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
            return globals().setdefault(name, getattr(module, name))
        if (
            name.isidentifier()
            and name[0] != "_"
            and importlib.util.find_spec(f".{name}", __name__)
        ):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})


register()
