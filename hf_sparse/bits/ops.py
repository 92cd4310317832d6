"""NumPy's bit packing for tensors on any device, as `torch.library` ops."""

import torch

from hf_sparse.backend import kernels
from hf_sparse.bits.views import as_bits, ceil_div

_PACKAGE = "hf_sparse.bits"


def packbits(x: torch.Tensor, bitorder: str = "big") -> torch.Tensor:
    """Packs the flattened `x` into uint8, one bit an element, as `numpy.packbits` does."""
    return _packbits(_flags(x), _is_big(bitorder))


def unpackbits(x: torch.Tensor, bitorder: str = "big", *, count: int | None = None) -> torch.Tensor:
    """The bits of the flattened uint8 `x`, as `numpy.unpackbits` gives them.

    `count` keeps that many bits, padding with zeros; a negative one drops that many at the end.
    """
    if x.dtype != torch.uint8:
        raise TypeError(f"unpackbits takes uint8, not {x.dtype}. Pass x.view(torch.uint8).")
    bits = _unpackbits(x.flatten(), _is_big(bitorder))
    if count is None:
        return bits
    if count < -len(bits):
        raise ValueError(f"count={count} drops more than the {len(bits)} bits that there are.")
    return torch.nn.functional.pad(bits, (0, count if count < 0 else count - len(bits)))


def segment_packbits(
    x: torch.Tensor, indptr: torch.Tensor, bitorder: str = "big"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Packs each `x[indptr[i] : indptr[i + 1]]` into whole bytes, one segment after another.

    Returns the bytes and the `indptr` of the segments in them. The size of the result depends on
    `indptr`'s values, so this waits for the device.
    """
    flags, big = _flags(x), _is_big(bitorder)
    if indptr.dtype not in (torch.int32, torch.int64) or indptr.dim() != 1 or not len(indptr):
        raise ValueError(
            "indptr must be a 1-D int32 or int64 tensor with one entry more than there are "
            f"segments, not {indptr.dtype} of shape {tuple(indptr.shape)}."
        )
    bounds = indptr.to(x.device, torch.int64)
    lengths = bounds.diff()
    if (bounds[0] < 0) | (bounds[-1] > len(flags)) | (lengths < 0).any():
        raise ValueError(
            f"indptr must never decrease, and must stay between 0 and {len(flags)}, x's length."
        )
    byte_bounds = torch.nn.functional.pad(((lengths + 7) // 8).cumsum(0), (1, 0))
    packed = _segment_packbits(flags, bounds, byte_bounds, int(byte_bounds[-1]), big)
    return packed, byte_bounds.to(indptr.dtype)


def _is_big(bitorder: str) -> bool:
    if bitorder not in ("big", "little"):
        raise ValueError(f"bitorder is {bitorder!r}. Use 'big' or 'little'.")
    return bitorder == "big"


def _flags(x: torch.Tensor) -> torch.Tensor:
    if x.is_floating_point() or x.is_complex():
        raise TypeError(f"Only booleans and integers can be packed, not {x.dtype}. Pass x != 0.")
    return (x if x.dtype == torch.bool else as_bits(x) != 0).flatten()


def _flag_bytes(flags: torch.Tensor) -> torch.Tensor:
    return flags.contiguous().view(torch.uint8)


@torch.library.custom_op("hf_sparse::packbits", mutates_args=())
def _packbits(flags: torch.Tensor, big: bool) -> torch.Tensor:
    packed = _packbits_result(flags, big)
    if len(packed):
        kernels(_PACKAGE, flags.device).packbits(_flag_bytes(flags), packed, big)
    return packed


@_packbits.register_fake
def _packbits_result(flags: torch.Tensor, big: bool) -> torch.Tensor:
    return flags.new_empty(ceil_div(flags.shape[0], 8), dtype=torch.uint8)


@torch.library.custom_op("hf_sparse::unpackbits", mutates_args=())
def _unpackbits(packed: torch.Tensor, big: bool) -> torch.Tensor:
    bits = _unpackbits_result(packed, big)
    if len(bits):
        kernels(_PACKAGE, packed.device).unpackbits(packed.contiguous(), bits, big)
    return bits


@_unpackbits.register_fake
def _unpackbits_result(packed: torch.Tensor, big: bool) -> torch.Tensor:
    return packed.new_empty(packed.shape[0] * 8)


@torch.library.custom_op("hf_sparse::segment_packbits", mutates_args=())
def _segment_packbits(
    flags: torch.Tensor, bounds: torch.Tensor, byte_bounds: torch.Tensor, nbytes: int, big: bool
) -> torch.Tensor:
    packed = _segment_packbits_result(flags, bounds, byte_bounds, nbytes, big)
    if nbytes:
        kernels(_PACKAGE, flags.device).segment_packbits(
            _flag_bytes(flags), bounds.contiguous(), byte_bounds.contiguous(), packed, big
        )
    return packed


@_segment_packbits.register_fake
def _segment_packbits_result(
    flags: torch.Tensor, bounds: torch.Tensor, byte_bounds: torch.Tensor, nbytes: int, big: bool
) -> torch.Tensor:
    return flags.new_empty(nbytes, dtype=torch.uint8)
