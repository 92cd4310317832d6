"""`2:4` in plain PyTorch: the specification that the kernels are tested against."""

from collections.abc import Sequence

import torch

from hf_sparse.bits.views import as_bits, is_nonzero, row_chunks
from hf_sparse.formats.two_four.layout import POSITION_CODES, empty_sections
from hf_sparse.kernels.plans import Plan, Sections


def _places(codes: torch.Tensor) -> torch.Tensor:
    return torch.stack([codes & 3, codes >> 2], dim=-1).long()


def encode(matrix: torch.Tensor) -> Sections:
    rows, cols = matrix.shape
    sections = empty_sections(matrix)
    values, positions = sections.values()
    all_codes = positions.new_zeros((rows, 2 * positions.shape[1]))
    codes = all_codes[:, : cols // 4]
    table = positions.new_tensor(POSITION_CODES)
    flag_bits = positions.new_tensor([1, 2, 4, 8])
    for chunk in row_chunks(matrix):
        groups = matrix[chunk].unflatten(1, (-1, 4))
        nonzero = is_nonzero(groups)
        codes[chunk] = table[(nonzero * flag_bits).sum(-1)]
        kept = torch.where(nonzero, as_bits(groups), 0).gather(-1, _places(codes[chunk]))
        values[chunk] = kept.flatten(1)
    torch.bitwise_or(all_codes[:, 0::2], all_codes[:, 1::2] << 4, out=positions)
    return sections


def decode(plan: Plan, payloads: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    values, positions = (plan.sections[name].view(payloads) for name in ("values", "positions"))
    groups = as_bits(out).unflatten(1, (-1, 4))
    codes = torch.stack([positions & 0x0F, positions >> 4], dim=-1).flatten(1)[:, : groups.shape[1]]
    groups.zero_().scatter_(2, _places(codes), values.unflatten(1, (-1, 2)))
