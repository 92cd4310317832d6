"""A compressed weight as `torch.compile` sees it: decoded, and not to be written to."""

import re
from typing import Any

import torch

from hf_sparse.torch_internals import DisableTorchFunctionSubclass

_Tensor: Any = torch.Tensor

_OPERATORS = "setitem iadd isub imul itruediv ifloordiv imod ipow"
# These give, or may give, tensors that share the weight's memory.
_VIEWS = (
    "__getitem__ adjoint as_strided bfloat16 broadcast_to chunk contiguous cpu cuda detach "
    "diagonal expand expand_as flatten float half hsplit moveaxis movedim narrow permute ravel "
    "reshape reshape_as select split split_with_sizes squeeze swapaxes swapdims t tensor_split to "
    "transpose type_as unbind unflatten unfold unsqueeze view view_as vsplit"
)


# The compiler can look a function up in a set, but cannot read every function's name.
_WRITING = {
    *(getattr(_Tensor, name) for name in dir(_Tensor) if re.fullmatch(r"[a-z]\w*_", name)),
    *(getattr(_Tensor, f"__{name}__") for name in _OPERATORS.split()),
    _Tensor.data.__set__,
}
_VIEWING = {
    *(getattr(_Tensor, name) for name in _VIEWS.split()),
    *(torch.t, torch.transpose, torch.reshape, torch.chunk, torch.split, torch.narrow),
    *(_Tensor.T.__get__, _Tensor.mT.__get__),
}
_REINTERPRETING = {_Tensor.view}
_DATA = {_Tensor.data.__get__}


class TracedWeight(torch.Tensor):
    """A write would reach only the graph's own decoded copy, so it raises.

    The compiler shows a subclass its methods, but neither `weight[index] = value` nor functions
    such as `torch.clamp_`.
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
        if func not in _VIEWING or not (args and isinstance(args[0], cls)):
            return result
        if isinstance(result, (list, tuple)):
            return tuple(piece.as_subclass(cls) for piece in result)
        # After a cast or a move, the result is a copy that its user may write to.
        is_copy = (result.dtype, result.device) != (args[0].dtype, args[0].device)
        return result if is_copy and func not in _REINTERPRETING else result.as_subclass(cls)
