"""`fixed12` in plain PyTorch: the specification that the kernels are tested against."""

from collections.abc import Sequence

import torch

from hf_sparse.formats.fixed12.layout import choose_codes
from hf_sparse.kernels.plans import Plan, Sections
from hf_sparse.kernels.reference import (
    count_classes,
    look_up,
    pack_fields,
    put_together,
    take_apart,
    unpack_fields,
)


def encode(matrix: torch.Tensor) -> Sections:
    coded, code_of_symbol, table = choose_codes(count_classes(matrix))
    symbols, shared = take_apart(matrix, coded, 8, 0)
    codes = pack_fields(look_up(torch.from_numpy(code_of_symbol).to(matrix.device), symbols), 4)
    return {**shared, "codes": codes.view(torch.int32).view(len(matrix), -1), "table": table}


def decode(plan: Plan, payloads: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    sections = plan.views(payloads)
    symbols = look_up(sections["table"].view(torch.uint8), unpack_fields(sections["codes"], 4))
    put_together(symbols, sections, 8, out)
