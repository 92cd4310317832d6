"""Compressed tensors: making one, and getting the original back."""

import dataclasses

import torch

from hf_sparse.bits.views import as_bits, count_nonzero, matrix_shape
from hf_sparse.errors import FormatError
from hf_sparse.formats import ops
from hf_sparse.formats.base import Spec
from hf_sparse.formats.scaling import Quantized, Scaling
from hf_sparse.formats.table import AUTO, DENSE, FORMATS, LAYOUTS, PLAIN, check_format_name


@dataclasses.dataclass(frozen=True, eq=False)
class CompressedTensor:
    """A tensor held as its format's payloads. `compress` makes one."""

    format: str
    shape: torch.Size
    dtype: torch.dtype
    payloads: dict[str, torch.Tensor] = dataclasses.field(repr=False)
    scaling: Scaling | None = None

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
        dtype = self.dtype if self.scaling is None else self.scaling.codes
        decoded = ops.decode(self.ordered_payloads(), self.format, self.shape, dtype)
        if self.scaling is None:
            return decoded
        return self.scaling.apply(decoded, self.payloads, self.dtype)

    def select(self, index: torch.Tensor) -> torch.Tensor:
        """`decompress()[index]`, decoding nothing else. An entry out of range is left unwritten."""
        if self.scaling is not None or self.format == DENSE:
            raise ValueError("Only a format without scales decodes by rows. Use decompress().")
        return ops.select(self.ordered_payloads(), self.format, self.shape, self.dtype, index)

    def unscaled(self) -> "CompressedTensor":
        """What the format itself holds: the 8-bit codes, if there is a scale."""
        if self.scaling is None:
            return self
        payloads = {part: self.payloads[part] for part in LAYOUTS[self.format].parts}
        return CompressedTensor(self.format, self.shape, self.scaling.codes, payloads)

    def ordered_payloads(self) -> list[torch.Tensor]:
        """In the order that the format's kernels take them."""
        return [self.payloads[part] for part in LAYOUTS[self.format].parts]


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


def try_compress(tensor: torch.Tensor, format: str, fused: bool = False) -> CompressedTensor | None:
    """As `compress`, but None in place of a dense copy. `fused` limits what "auto" considers."""
    check_format_name(format)
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"compress takes a torch.Tensor, not {type(tensor).__name__}.")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ValueError("compress needs a tensor's values: load it, or call to_dense(), first.")
    matrix = tensor.detach().resolve_neg().contiguous().view(matrix_shape(tensor.shape))
    if format != AUTO:
        return encode_as(matrix, format, tensor.shape)

    best = None
    for least, name in sorted(_least_sizes(matrix, fused), key=lambda size: size[0]):
        smallest = tensor.nbytes if best is None else best.nbytes
        if least >= smallest:
            break
        try:
            candidate = encode_as(matrix, name, tensor.shape)
        except FormatError:
            continue
        if candidate.nbytes < smallest:
            best = candidate
    return best


def compress_quantized(weight: Quantized, format: str) -> CompressedTensor:
    """The codes stay 8-bit, even where no format makes them smaller."""
    codes, scale, zero_point, block = weight
    stored = try_compress(codes, format) or encode_as(codes.contiguous(), PLAIN, codes.shape)
    scaling = Scaling(codes.dtype, block, zero_point is not None)
    grids = (grid for grid in (scale, zero_point) if grid is not None)
    own = (as_bits(grid).clone(memory_format=torch.contiguous_format) for grid in grids)
    payloads = stored.payloads | dict(zip(scaling.parts, own, strict=True))
    return CompressedTensor(stored.format, codes.shape, scale.dtype, payloads, scaling)


def _least_sizes(matrix: torch.Tensor, fused: bool) -> list[tuple[int, str]]:
    if not matrix.numel() or not any(matrix.dtype in format.dtypes for format in FORMATS.values()):
        return []
    spec, nonzeros, sizes = Spec(matrix.dtype, tuple(matrix.shape)), count_nonzero(matrix), []
    for name, format in FORMATS.items():
        try:
            format.check_layout(spec)
        except FormatError:
            continue
        if (format.fused_dtypes or not fused) and format.is_worth_trying(spec, nonzeros):
            sizes.append((format.least_nbytes(spec, nonzeros), name))
    return sizes


def encode_as(matrix: torch.Tensor, name: str, shape: torch.Size) -> CompressedTensor:
    format = LAYOUTS[name]
    payloads = dict(zip(format.parts, format.encode(matrix), strict=True))
    return CompressedTensor(name, shape, matrix.dtype, payloads)
