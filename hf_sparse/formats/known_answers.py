"""Weights and inputs for which every kernel has exactly one right answer.

A common weight is below 1 and a multiple of 2^-15, and an input is 0, 1 or -1. So a product's sums
are exact in float32 in any order, and only the last rounding remains. Each row also has two rare
weights, whose exponents are too many for a code, so that some are escapes. They lie in a few
columns that hold nothing else, and one row of the input reads those columns alone.

The numbers come from NumPy generators of their own, which leaves torch's random state alone.
"""

import numpy as np
import torch

from hf_sparse.bits.views import as_bits, is_nonzero
from hf_sparse.formats.base import Format

_BIAS = 127  # That of bf16's exponent.
_MOST_TERMS = 384  # With a bias, they sum to less than 2^9, which float32 holds to 2^-15.

# How far below 2^0 an exponent lies. The spread ones reach every tier of a code. The others are
# as few as pruning leaves, for which a stacked format stores seven raw bits.
_SPREAD = np.arange(32, dtype=np.uint16) % 8 + 1
_FEW = np.repeat(np.array([1, 2, 3, 4], np.uint16), [14, 13, 4, 1])

# The weights that a group of four may keep in 2:4, first weight lowest.
_TWO_OF_FOUR = np.array([3, 5, 6, 9, 10, 12] * 40 + [0, 1, 2, 4, 8], np.uint8)

# -0.0, both infinities, two NaNs, and the least and greatest subnormals.
_UNUSUAL = np.array([0x8000, 0x7F80, 0xFF80, 0x7FC1, 0xFFFF, 0x0001, 0x807F], np.uint16)


def weights_to_multiply(
    format: Format, dtype: torch.dtype, shape: tuple[int, int], seed: int, is_spread: bool = True
) -> torch.Tensor:
    """A CPU matrix of a 16-bit dtype, with the zeros that the format is meant for."""
    random, (rows, cols) = np.random.default_rng(seed), shape
    noise = random.integers(0, 1 << 16, shape, np.uint16)
    bits = noise & 0x807F | _BIAS - (_SPREAD if is_spread else _FEW)[noise >> 7 & 31] << 7
    bits *= _kept(format, shape, random)
    rare, row = _rare_columns(cols), np.arange(rows)
    bits[:, rare] = 0
    exponent = _BIAS + 1 + row % (20 if dtype == torch.bfloat16 else 13)
    if not is_spread:  # Seven raw bits make an escape of every large weight, so few may be large.
        exponent = np.where(row % 7 == 0, exponent, _BIAS - 1 - row % 8)
    for col in (rare[row % len(rare)], rare[(row + 1) % len(rare)]):
        for place in range(4):  # 2:4 has no room for a third weight in the group.
            bits[row, np.minimum(col // 4 * 4 + place, cols - 1)] = 0
        bits[row, col] = noise[row, col] & 0x807F | exponent << 7
    return torch.from_numpy(bits.view(np.int16)).view(torch.bfloat16).to(dtype)


def weights_to_decode(
    format: Format, dtype: torch.dtype, shape: tuple[int, int], seed: int, is_spread: bool = True
) -> torch.Tensor:
    """A CPU matrix of any dtype that the format holds, NaNs and subnormals included."""
    if dtype == torch.bfloat16:
        matrix = weights_to_multiply(format, dtype, shape, seed, is_spread)
        first_column = as_bits(matrix).numpy()[:, 0].view(np.uint16)
        rows = first_column.nonzero()[0][: len(_UNUSUAL)]
        first_column[rows] = _UNUSUAL[: len(rows)]
    else:
        random = np.random.default_rng(seed)
        noise = random.integers(0, 256, (shape[0], shape[1] * dtype.itemsize), np.uint8)
        bits = noise.view(f"i{dtype.itemsize}") * _kept(format, shape, random)
        matrix = torch.from_numpy(bits).view(dtype)
    if not format.keeps_negative_zero:
        as_bits(matrix).mul_(is_nonzero(matrix))
    return matrix


def inputs(batch: int, cols: int, dtype: torch.dtype, seed: int) -> torch.Tensor:
    """Rows that share out the common columns, and in a batch of several a last for the rare."""
    random, x = np.random.default_rng(seed), np.zeros((batch, cols), np.float32)
    rare, sharing = _rare_columns(cols), max(1, batch - 1)
    common = random.permutation(np.delete(np.arange(cols), rare))
    for row in range(sharing):
        own = common[row::sharing][:_MOST_TERMS]
        x[row, own] = 2 * random.integers(0, 2, len(own)) - 1
    x[sharing:, rare] = 1
    return torch.from_numpy(x).to(dtype)


def bias(rows: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(np.arange(rows) % 7 - 3).to(dtype)


def product(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`x @ weight.T + bias` for this module's CPU tensors, rounded once."""
    sums = x.float().numpy() @ weight.float().numpy().T
    return torch.from_numpy(sums if bias is None else sums + bias.float().numpy()).to(x.dtype)


def chosen_product(x: torch.Tensor, experts: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    """Row p of `x` times expert `chosen[p]`."""
    rows = [product(row[None], experts[e]) for row, e in zip(x, chosen.tolist(), strict=True)]
    return torch.cat(rows)


def settled(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """`found`, without the differences that a sound product may have.

    A sum of zero may have either sign. AMD's RDNA matrix cores are reported to round even sums
    that float32 holds, so there a last bit may differ too.
    """
    if not found.is_floating_point():
        return found
    tolerance = 0.0 if torch.version.hip is None else torch.finfo(found.dtype).eps
    is_near = torch.isclose(found.float(), expected.float(), rtol=tolerance, atol=tolerance / 8)
    return torch.where(is_near, expected, found)


def _rare_columns(cols: int) -> np.ndarray:
    """The first and the last are among them, and no two share a group of four."""
    return np.array([0, cols // 3, cols // 2 + 1, cols - 1])


def _kept(format: Format, shape: tuple[int, int], random: np.random.Generator) -> np.ndarray:
    if format.typical_sparsity == "2:4":
        groups = random.choice(_TWO_OF_FOUR, (shape[0], shape[1] // 4, 1))
        return (groups >> np.arange(4, dtype=np.uint8) & 1).view(bool).reshape(shape)
    kept = np.ones(shape, bool)
    if format.typical_sparsity is not None:
        kept[3:] = random.integers(0, 2, kept[3:].shape, bool)  # The first rows stay full.
        kept[4:5] = False
    return kept
