"""Modules that keep their own forward method, and read each weight through a lazy tensor."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import nn

from hf_sparse.formats import PARTS, CompressedTensor
from hf_sparse.nn.arrangement import Arrangement
from hf_sparse.nn.functional import FUSED
from hf_sparse.nn.module import CompressedModule, payload_name
from hf_sparse.nn.traced import TracedWeight
from hf_sparse.nn.weight import LazyWeight
from hf_sparse.torch_internals import is_jit_tracing

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class DecodingModule(CompressedModule):
    """A base that leaves a module's forward method as it is, and decodes each weight on use."""

    # This has the weights whose dtype is not the marker's, such as a float32 router's.
    _other_dtypes: Mapping[str, torch.dtype] = MappingProxyType({})

    _hf_quantized_needs_local_tp = False  # None of its weights is compressed if it is sliced.
    _may_call_matmul = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Builds a dense module. PEFT, for one, makes its convolutions by `type(layer)(...)`."""
        bases = (base for base in type(self).__mro__ if issubclass(base, nn.Module))
        dense_class: Any = next(base for base in bases if not issubclass(base, CompressedModule))
        self.__class__ = dense_class
        dense_class.__init__(self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in self.__dict__.get("_held", ()):
            return self.dense_weight(name)
        return super().__getattr__(name)

    def dtype_of(self, name: str) -> torch.dtype:
        return self._other_dtypes.get(name, self.compute_dtype)

    def can_hold_dtype(self, dtype: torch.dtype) -> bool:
        return True

    def hold(self, name: str, stored: CompressedTensor, compute_dtype: torch.dtype) -> None:
        others = {own: dtype for own, dtype in self._other_dtypes.items() if own != name}
        if self._held.keys() - {name, *others} and compute_dtype != self.compute_dtype:
            others[name], compute_dtype = compute_dtype, self.compute_dtype
        self._other_dtypes = others
        super().hold(name, stored, compute_dtype)

    def dense_weight(self, name: str) -> torch.Tensor:
        weight = super().dense_weight(name)
        if torch.compiler.is_compiling() or not isinstance(weight, LazyWeight):
            return weight
        if is_jit_tracing():  # A lazy tensor would become a constant that cannot be saved.
            return weight.decode().as_subclass(TracedWeight)
        if self._may_call_matmul and not self.is_frozen:
            weight = weight.seeming_trainable()
        return weight.seeming_a_parameter()

    def why_exact(self) -> str | None:
        if self.matmul == FUSED and isinstance(self, nn.Linear):
            return f"{self._dense_class.__name__} multiplies in its own forward method"
        return None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        device = self.stored(next(iter(self._held))).device
        dtypes = {
            name: fn(torch.empty(0, dtype=dtype, device=device)).dtype
            for name, dtype in self._other_dtypes.items()
        }
        arrangements = {
            name: _rearranged(self.arrangement(name), fn, device) for name in self._held
        }
        was_cast = dtypes != self._other_dtypes
        super()._apply(fn, recurse)
        self._other_dtypes, self._arrangements = dtypes, arrangements
        if was_cast:
            self.round_to_dtype()
        return self


class DecodingConvolution(DecodingModule):
    """The base that goes before a convolution's own class."""

    _may_call_matmul = False


def _rearranged(
    old: Arrangement, fn: Callable[[torch.Tensor], torch.Tensor], device: torch.device
) -> Arrangement:
    """Follows `.to(memory_format=...)`, which shows only in what `fn` does to a small tensor."""
    if old.shape is None or (channels_last := _CHANNELS_LAST.get(len(old.shape))) is None:
        return old
    for before, after in (
        (torch.contiguous_format, channels_last),
        (channels_last, torch.contiguous_format),
    ):
        probe = torch.empty((2,) * len(old.shape), device=device, memory_format=before)
        if fn(probe).is_contiguous(memory_format=after):
            return old.fitting(old.empty((), probe.dtype).to(memory_format=after))
    return old


_OWN_NAMES = frozenset(
    name
    for base in (CompressedModule, DecodingModule)
    for name in (*vars(base), *base.__annotations__)
    if not name.startswith("__") and not hasattr(nn.Module, name) and name != "transposed"
)


def clashing_name(module: nn.Module, weights: list[str]) -> str | None:
    """Returns a name of the dense module that compressing its `weights` would take, if any."""
    own = {*dir(type(module)), *vars(module), *module._parameters, *module._buffers}
    needed = _OWN_NAMES | {payload_name(name, part) for name in weights for part in PARTS}
    return min(needed & (own | module._modules.keys()), default=None)
