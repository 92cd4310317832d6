"""Tensors for each format, and comparison by bits."""

import torch

from hf_sparse.bits.views import Spec, as_bits, bits_dtype, matrix_shape
from hf_sparse.formats import CURRENT, FORMATS, Stored
from hf_sparse.kernels.narrowing import narrower_dtypes

FORMAT_DTYPES = [(name, dtype) for name, format in FORMATS.items() for dtype in format.dtypes]
FUSED_FORMATS = [name for name, format in FORMATS.items() if format.fused_dtypes]

E4M3 = torch.float8_e4m3fn
# Each dtype, with each narrower one that `huffman` may store it as.
NARROWINGS = [(wide, own) for wide in FORMATS["huffman"].dtypes for own in narrower_dtypes(wide)]


def normal(shape, dtype=torch.bfloat16):
    return (torch.randn(shape) * 0.02).to(dtype)


def small_integers(shape):
    return torch.randint(-8, 9, shape).bfloat16()


def any_bits(shape, dtype):
    limits = torch.iinfo(bits_dtype(dtype))
    return torch.randint(limits.min, limits.max + 1, shape).to(bits_dtype(dtype)).view(dtype)


def every_value(narrow, wide):
    """A matrix in `wide` of all the values that both dtypes hold, with zeros for the others."""
    limits = torch.iinfo(bits_dtype(narrow))
    values = torch.arange(limits.min, limits.max + 1).to(bits_dtype(narrow)).view(narrow).float()
    return torch.where(values.to(wide).float() == values, values, 0).to(wide).view(-1, 128)


def is_two_four(format):
    return FORMATS[format].typical_sparsity == "2:4"


def fitted(format, tensor, density=0.5):
    """`tensor`, with as many of its weights set to +0.0 as suits the format."""
    if FORMATS[format].keeps_negative_zero:
        return tensor
    if is_two_four(format):
        keep = (torch.rand(tensor.numel() // 4, 4).argsort(1) < 2).view(tensor.shape)
        keep &= torch.rand(tensor.shape) < 2 * density
    else:
        keep = torch.rand(tensor.shape) < density
    return torch.where(keep, as_bits(tensor), 0).view(tensor.dtype)


def expected_back(format, tensor):
    if FORMATS[format].keeps_negative_zero:
        return tensor
    return torch.where(tensor.double() == 0, 0, as_bits(tensor)).view(tensor.dtype)


def allowed(format, shape):
    return not is_two_four(format) or (len(shape) > 0 and shape[-1] % 4 == 0)


def plan_of(packed):
    packed = packed.unscaled()
    matrix = Spec(packed.dtype, matrix_shape(packed.shape))
    return CURRENT[packed.format].plan(matrix, packed.ordered_payloads())


def sections_of(packed):
    """Views of the payloads, so writing to one changes `packed`."""
    return plan_of(packed).views(packed.ordered_payloads())


def check_payloads(packed):
    """Raises CheckpointError where a load would."""
    stored = Stored.describing(packed)
    stored.check({part: Spec(p.dtype, tuple(p.shape)) for part, p in packed.payloads.items()})
    stored.check_structure(packed.payloads)


def assert_same_bits(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert torch.equal(as_bits(found.detach()).cpu(), as_bits(expected.detach()).cpu())
