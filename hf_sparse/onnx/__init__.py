"""Makes the weights of an ONNX model 2:4, and checks that they are. Needs the extra [onnx]."""

try:
    import onnx as _onnx  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'ONNX files need the onnx package ({error}). Run: pip install "hf-sparse[onnx]"',
        name=error.name,
    ) from error

from hf_sparse.onnx.report import Report
from hf_sparse.onnx.sparsity import check, prune

__all__ = ["Report", "check", "prune"]
