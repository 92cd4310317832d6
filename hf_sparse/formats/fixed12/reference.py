"""`fixed12` in plain PyTorch: the specification that the kernels are tested against."""

from collections.abc import Sequence

import torch

from hf_sparse.formats.fixed12.layout import choose_codes
from hf_sparse.kernels.exponents import count_symbols, put_together, take_apart


def encode(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    coded, code_of_symbol, table = choose_codes(count_symbols(matrix))
    symbols, *shared = take_apart(matrix, coded)
    nibbles = torch.from_numpy(code_of_symbol).to(matrix.device)[symbols]
    nibbles = torch.nn.functional.pad(nibbles, (0, -matrix.shape[1] % 8)).flatten()
    codes = (nibbles[0::2] | nibbles[1::2] << 4).view(torch.int32).view(len(matrix), -1)
    return codes, table.to(matrix.device), *shared


def decode(payloads: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    codes, table, raw, escapes, _ = payloads
    nibbles = codes[..., None] >> torch.arange(0, 32, 4, device=out.device) & 0x0F
    put_together(table.view(torch.uint8)[nibbles.flatten(1).long()], raw, escapes, out)
