"""What all modules with compressed weights share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from hf_sparse.errors import CheckpointError, warn
from hf_sparse.formats import CompressedTensor, Spec, Stored
from hf_sparse.nn.weight import ReadOnlyWeight, refuse_write


def payload_name(weight_name: str, part: str) -> str:
    return f"{weight_name}_{part}"


def transpose(matrices: torch.Tensor) -> torch.Tensor:
    return matrices.mT.clone(memory_format=torch.contiguous_format)


def to_dense(decoded: torch.Tensor, dtype: torch.dtype, transposed: bool = False) -> torch.Tensor:
    """As the dense module would hold it."""
    decoded = decoded if decoded.dtype == dtype else decoded.to(dtype)
    return transpose(decoded) if transposed else decoded


def weight_property(name: str) -> Any:
    return property(lambda module: module.dense_weight(name))


class CompressedModule(nn.Module):
    """Holds each weight as [..., outputs, inputs], in parameters named `<weight>_<part>`.

    They are integers, so no `.to(dtype)` can cast them, and parameters, so offloading moves them.
    """

    transposed: bool  # Whether the dense module's weights are [..., inputs, outputs].
    matmul: str
    compute_dtype: torch.dtype  # The dtype that the dense module's weights would have by now.
    _dense_class: type[nn.Module]
    _held: dict[str, Stored]
    _payload_names: dict[str, tuple[tuple[str, str], ...]]

    _hf_quantized_needs_local_tp = True  # Tells tensor parallelism to pass plain tensors.

    def stored(self, name: str) -> CompressedTensor:
        payloads: Any = {part: self._parameters[key] for part, key in self._payload_names[name]}
        return self._held[name].holding(payloads)

    def dense_weight(self, name: str) -> torch.Tensor:
        """Decodes on use."""
        if name not in self._held:
            return nn.Module.__getattr__(self, name)  # type: ignore[return-value]
        stored = self.stored(name)
        decode = functools.partial(_decode, stored, self.compute_dtype, self.transposed)
        if torch.compiler.is_compiling():
            return decode()
        like = torch.empty(stored.shape, dtype=self.compute_dtype, device="meta")
        return ReadOnlyWeight(decode, transpose(like) if self.transposed else like, stored.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_held", ()):
            refuse_write()
        super().__setattr__(name, value)

    def dtype_for(self, x: torch.Tensor) -> torch.dtype:
        """PEFT widens a model to float32 parameter by parameter, which passes payloads by."""
        is_widened = x.dtype == torch.float32 and not torch._C._is_any_autocast_enabled()
        return (
            torch.promote_types(self.compute_dtype, x.dtype) if is_widened else self.compute_dtype
        )

    def why_exact(self) -> str | None:
        """Why the module runs exact although "fused" was asked for, if it does."""
        return None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        device = self.stored(next(iter(self._held))).device
        probe = torch.empty(0, dtype=self.compute_dtype, device=device)
        if fn(probe.to(torch.int16)).dtype != torch.int16:
            raise RuntimeError("Module.type() would cast compressed bytes. Use .to(dtype).")
        was_fused = not self.why_exact()
        self.compute_dtype = fn(probe).dtype
        super()._apply(fn, recurse)
        if was_fused and (reason := self.why_exact()):
            warn(f"{reason}, so layers now run exact.")
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A weight is taken whole or not at all: a mix of two weights' payloads is neither."""
        for name, names in self._payload_names.items():
            if getattr(state_dict.get(prefix + name), "ndim", 0) > 1:
                raise RuntimeError(
                    f"The state dict has {prefix}{name} dense, but here it is compressed. Call "
                    "model.dequantize() first."
                )
            given = {
                part: state_dict[prefix + key] for part, key in names if prefix + key in state_dict
            }
            if given:
                self._make_room(name, given, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _make_room(self, name: str, given: dict[str, torch.Tensor], prefix: str) -> None:
        try:
            self._held[name].check({p: Spec(t.dtype, tuple(t.shape)) for p, t in given.items()})
            if not any(tensor.is_meta for tensor in given.values()):
                self._held[name].check_structure({p: t.detach() for p, t in given.items()})
        except CheckpointError as error:
            raise RuntimeError(
                f"Cannot load {prefix}{name}: {error}. Load a state dict of the same formats."
            ) from None
        for part, payload in self.stored(name).payloads.items():
            if payload.shape != given[part].shape:  # Its size depends on the values.
                payload.data = payload.new_empty(given[part].shape)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # By its bases, since pickle cannot name a class that was made at run time.
        kind = vars(type(self)).get("_made_from")
        if kind is None:
            return super().__reduce_ex__(protocol)
        return _new_module, tuple(kind), self.__getstate__()


class Kind(NamedTuple):
    """The bases of a class that is made at run time, for a model's own module class."""

    first: Any
    second: Any
    name: str


@functools.cache
def joined_class(kind: Kind) -> Any:
    return type(kind.name, kind[:2], {"_made_from": kind, "__module__": __name__})


def _new_module(*kind: Any) -> nn.Module:
    return object.__new__(joined_class(Kind(*kind)))


def _decode(stored: CompressedTensor, dtype: torch.dtype, transposed: bool) -> torch.Tensor:
    return to_dense(stored.decompress(), dtype, transposed)
