"""What the formats that code a bf16's exponent share: raw bytes, and escapes for rare exponents.

Swapping bits 15 and 7 of a bf16 splits it into two whole bytes:

    bf16      s e7 e6 e5 e4 e3 e2 e1 | e0 m6 m5 m4 m3 m2 m1 m0
    swapped  e0 e7 e6 e5 e4 e3 e2 e1 |  s m6 m5 m4 m3 m2 m1 m0
             symbol: coded             raw: stored as it is

A weight whose symbol has no code is stored as +0.0 and listed as an escape. A decoder writes
escapes over its output; a product adds their terms, and the zeros in their places add nothing.

    raw            int32 [rows, 2 * ceil(cols / 8)]  row-major, little-endian, padded with zeros
    escapes        int64 [count + 1]   row-major position << 16 | bits, ascending, then END
    escape_starts  int64 [chunks + 1]  the number of escapes before each 16384 weights
"""

import numpy as np
import torch

from hf_sparse.bits.views import ceil_div

CHUNK = 16384
END = (1 << 63) - 1
ESCAPE_BITS = 64

_EXPONENTS = np.arange(256)
SYMBOL_OF_EXPONENT = (_EXPONENTS & 1) << 7 | _EXPONENTS >> 1


def raw_shape(rows: int, cols: int) -> tuple[int, int]:
    return rows, 2 * ceil_div(cols, 8)


def count_symbols(matrix: torch.Tensor) -> np.ndarray:
    return (
        _split(matrix.view(torch.int16).long())[0].flatten().bincount(minlength=256).cpu().numpy()
    )


def take_apart(matrix: torch.Tensor, coded: np.ndarray) -> tuple[torch.Tensor, ...]:
    """The symbols, `raw`, `escapes` and `escape_starts`, given which symbols have a code."""
    bits = matrix.view(torch.int16).long() & 0xFFFF
    kept = torch.from_numpy(coded).to(matrix.device)[_split(bits)[0]]
    positions = (~kept).flatten().nonzero().flatten()
    escapes = torch.cat([positions << 16 | bits.flatten()[positions], bits.new_tensor([END])])
    chunks = torch.arange(ceil_div(matrix.numel(), CHUNK) + 1, device=matrix.device)
    symbols, raw_bytes = _split(bits * kept)
    raw = torch.nn.functional.pad(raw_bytes.to(torch.uint8), (0, -matrix.shape[1] % 8))
    raw = raw.flatten().view(torch.int32).view(len(matrix), -1)
    return symbols, raw, escapes, torch.searchsorted(positions, chunks * CHUNK)


def put_together(
    symbols: torch.Tensor, raw: torch.Tensor, escapes: torch.Tensor, out: torch.Tensor
) -> None:
    """`symbols` may be wider than `out`."""
    rows, cols = out.shape
    raw_bytes = raw.flatten().view(torch.uint8).view(rows, -1)
    high, low = _split(symbols[:, :cols].int() << 8 | raw_bytes[:, :cols])
    bits = out.view(torch.int16).copy_(high << 8 | low)
    bits.view(-1)[escapes[:-1] >> 16] = escapes[:-1].to(torch.int16)


def _split(bits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The high and low byte with their top bits swapped, which is its own inverse."""
    return bits >> 8 & 0x7F | bits & 0x80, bits >> 8 & 0x80 | bits & 0x7F
