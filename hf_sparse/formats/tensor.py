"""Compressed tensors: making one, and getting the original back."""

import dataclasses
from collections.abc import Sequence

import torch

from hf_sparse.bits.views import matrix_shape
from hf_sparse.errors import FormatError
from hf_sparse.formats.base import Spec
from hf_sparse.formats.table import AUTO, DENSE, FORMATS, check_format_name

# Not torch.library.custom_op, whose wrappers cost as much as decoding a small layer.
_LIBRARY = torch.library.Library("hf_sparse", "FRAGMENT")
_LIBRARY.define("decode(Tensor[] payloads, str format, int[] shape, ScalarType dtype) -> Tensor")


def _decode_result(
    payloads: Sequence[torch.Tensor], format: str, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=payloads[0].device)


def _decode(
    payloads: Sequence[torch.Tensor], format: str, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    # A new tensor for each call, so that threads and streams share nothing.
    out = _decode_result(payloads, format, shape, dtype)
    matrix = out if len(shape) == 2 else out.view(matrix_shape(shape))
    FORMATS[format].decode([part.contiguous() for part in payloads], matrix)
    return out


_LIBRARY.impl("decode", _decode, "CompositeExplicitAutograd")
torch.library.register_fake("hf_sparse::decode", _decode_result, lib=_LIBRARY)


@dataclasses.dataclass(frozen=True, eq=False)
class CompressedTensor:
    """A tensor held as its format's payloads. `compress` makes one."""

    format: str
    shape: torch.Size
    dtype: torch.dtype
    payloads: dict[str, torch.Tensor] = dataclasses.field(repr=False)

    @property
    def nbytes(self) -> int:
        """The size of all payloads, tables and indices included."""
        return sum(payload.nbytes for payload in self.payloads.values())

    @property
    def device(self) -> torch.device:
        return next(iter(self.payloads.values())).device

    def to(self, device: torch.device | str | int) -> "CompressedTensor":
        """The same tensor on `device`. Only compressed bytes move."""
        if isinstance(device, torch.dtype):
            raise TypeError("A compressed tensor cannot be cast. Cast the result of decompress().")
        moved = {part: payload.to(device) for part, payload in self.payloads.items()}
        return dataclasses.replace(self, payloads=moved)

    def decompress(self) -> torch.Tensor:
        """The original, as a new contiguous tensor on the payloads' device."""
        if self.format == DENSE:
            return self.payloads["values"].clone()
        payloads = [self.payloads[part] for part in FORMATS[self.format].parts]
        return torch.ops.hf_sparse.decode.default(payloads, self.format, self.shape, self.dtype)


def compress(tensor: torch.Tensor, format: str = AUTO) -> CompressedTensor:
    """Stores `tensor` losslessly, on its device. Rows run along its last axis.

    "auto" takes the smallest format that fits, and gives "dense" if none saves anything.
    A format asked for by name raises FormatError if the tensor does not fit it.
    """
    compressed = try_compress(tensor, format)
    if compressed is None:
        copy = tensor.detach().clone(memory_format=torch.contiguous_format)
        return CompressedTensor(DENSE, tensor.shape, tensor.dtype, {"values": copy})
    return compressed


def try_compress(tensor: torch.Tensor, format: str) -> CompressedTensor | None:
    """As `compress`, but None in place of a dense copy."""
    check_format_name(format)
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"compress takes a torch.Tensor, not {type(tensor).__name__}.")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ValueError("compress needs a tensor's values: load it, or call to_dense(), first.")
    matrix = tensor.detach().resolve_neg().contiguous().view(matrix_shape(tensor.shape))
    if format != AUTO:
        return _encode(matrix, format, tensor.shape)

    best = None
    for least, name in sorted(_least_sizes(matrix), key=lambda size: size[0]):
        smallest = tensor.nbytes if best is None else best.nbytes
        if least >= smallest:
            break
        try:
            candidate = _encode(matrix, name, tensor.shape)
        except FormatError:
            continue
        if candidate.nbytes < smallest:
            best = candidate
    return best


def _least_sizes(matrix: torch.Tensor) -> list[tuple[int, str]]:
    sizes = []
    for name, format in FORMATS.items():
        try:
            format.check_layout(Spec(matrix.dtype, tuple(matrix.shape)))
        except FormatError:
            continue
        sizes.append((format.least_nbytes(matrix), name))
    return sizes


def _encode(matrix: torch.Tensor, name: str, shape: torch.Size) -> CompressedTensor:
    format = FORMATS[name]
    payloads = dict(zip(format.parts, format.encode(matrix), strict=True))
    return CompressedTensor(name, shape, matrix.dtype, payloads)
