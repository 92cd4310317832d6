"""A compressed weight as `torch.compile` sees it: decoded, and not to be written to."""

import re
from typing import Any

import torch

from hf_sparse.torch_internals import DisableTorchFunctionSubclass

_Tensor: Any = torch.Tensor

# The compiler can look a function up in a set, but cannot read every function's name.
_WRITING = {
    *(getattr(_Tensor, name) for name in dir(_Tensor) if re.fullmatch(r"[a-z]\w*_", name)),
    *(getattr(_Tensor, f"__{name}__") for name in ("setitem", "iadd", "isub", "imul", "itruediv")),
    _Tensor.data.__set__,
}
_VIEWING = {
    *(getattr(_Tensor, name) for name in ("detach", "t", "transpose", "view", "reshape")),
    *(_Tensor.flatten, _Tensor.narrow, _Tensor.__getitem__),
    *(getattr(_Tensor, name).__get__ for name in ("T", "mT")),
}
_DATA = {_Tensor.data.__get__}


class TracedWeight(torch.Tensor):
    """A write would reach only the graph's own decoded copy, so it raises.

    The compiler shows a subclass every write but `weight[index] = value`.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(args[0] if func in _WRITING else kwargs.get("out"), cls):
            raise RuntimeError(
                "Compiled code cannot write to a compressed weight. Run this step without "
                "torch.compile, or list the layer in ignore."
            )
        # The compiler fails to make a subclass of what `.data` gives.
        func = _Tensor.detach if func in _DATA else func
        with DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
        return result.as_subclass(cls) if func in _VIEWING else result
