"""A compressed layer's `.weight` is a tensor that decodes on use and refuses writes.

Models read `.weight` for its dtype or pass it to their own ops, so it must exist. A plain decoded
copy would swallow writes, such as merging an adapter, and leave the model unchanged.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from hf_sparse.torch_internals import (
    disabled_torch_function,
    make_wrapper_subclass,
    schema_of,
    tree_leaves,
    tree_map_only,
)


def refuse_write() -> NoReturn:
    raise RuntimeError(
        "A compressed weight is read-only. Call model.dequantize() before changing or training it."
    )


class ReadOnlyWeight(torch.Tensor):
    _is_hf_initialized = True  # This tells Transformers not to fill it with random numbers.
    _decode: Callable[[], torch.Tensor]

    __torch_function__ = disabled_torch_function

    @staticmethod
    def __new__(
        cls, decode: Callable[[], torch.Tensor], like: torch.Tensor, device: torch.device
    ) -> "ReadOnlyWeight":
        """`like` is a meta tensor with the dtype, shape and strides of `decode()`."""
        # Autograd refuses to record an inference tensor as the view of an ordinary one.
        with torch.inference_mode(like.is_inference()):
            weight = make_wrapper_subclass(
                cls, like.shape, like.stride(), like.storage_offset(), None, like.dtype,
                device=device,
            )  # fmt: skip
        weight._decode = decode
        return weight

    def _like(self) -> torch.Tensor:
        with torch.inference_mode(self.is_inference()):
            meta = torch.empty(0, dtype=self.dtype, device="meta")
            return meta.set_(
                meta.untyped_storage(), self.storage_offset(), self.shape, self.stride()
            )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Under inference_mode, ops such as reshape arrive whole, and may or may not be views.
        if op.is_view and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        for i, argument in enumerate(schema_of(op).arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                written = args[i] if i < len(args) else kwargs.get(argument.name)
                if any(isinstance(leaf, cls) for leaf in tree_leaves(written)):
                    refuse_write()
        if op.is_view and isinstance(args[0], cls):
            return args[0]._view(lambda tensor: op(tensor, *args[1:], **kwargs))
        args, kwargs = tree_map_only(cls, lambda weight: weight._decode(), (args, kwargs))
        return op(*args, **kwargs)

    def _view(self, take: Callable[[torch.Tensor], Any]) -> Any:
        """Views are read-only too, or `weight[0] = 0` would write to a temporary."""
        like = take(self._like())
        if isinstance(like, torch.Tensor):
            return ReadOnlyWeight(lambda: take(self._decode()), like, self.device)
        pieces = functools.cache(lambda: take(self._decode()))
        return [
            ReadOnlyWeight(functools.partial(lambda i: pieces()[i], i), piece, self.device)
            for i, piece in enumerate(like)
        ]

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        refuse_write()

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted:
            refuse_write()

    def requires_grad_(self, requires_grad: bool = True) -> "ReadOnlyWeight":
        self.requires_grad = requires_grad
        return self

    def data_ptr(self) -> int:
        raise RuntimeError("A compressed weight has no dense memory. Use weight.clone().")

    def tolist(self) -> Any:
        return self._decode().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._decode().numpy(force=force)
        array.flags.writeable = False
        return array

    def __format__(self, spec: str) -> str:
        return format(self._decode(), spec)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self._decode().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._decode().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ReadOnlyWeight({list(self.shape)}, dtype={self.dtype}, device={self.device})"
