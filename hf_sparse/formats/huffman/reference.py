"""`huffman` in plain PyTorch: the specification that the kernels are tested against."""

from collections.abc import Sequence

import torch

from hf_sparse.bits.views import as_bits
from hf_sparse.formats.huffman import layout
from hf_sparse.formats.huffman.code import ONWARD, build_code
from hf_sparse.formats.huffman.layout import FIRST_ORDER
from hf_sparse.formats.huffman.sizes import BLOCK
from hf_sparse.kernels import planes
from hf_sparse.kernels.exponents import GROUP
from hf_sparse.kernels.narrowing import narrowed
from hf_sparse.kernels.plans import Plan, Sections
from hf_sparse.kernels.reference import (
    count_classes,
    look_up,
    pack_fields,
    put_together,
    take_apart,
    unpack_fields,
)


def encode(matrix: torch.Tensor, raw_widths: tuple[int, ...] = (8,)) -> Sections:
    stored = narrowed(matrix)
    bits = planes.coded_bits(stored)
    code = build_code(count_classes(bits), planes.raw_widths_of(stored.dtype, raw_widths))
    symbols, shared = take_apart(bits, code.coded, code.raw_bits, int(code.symbols[0]))
    rank_of_symbol = symbols.new_zeros(256)
    rank_of_symbol[code.symbols.tolist()] = torch.arange(len(code.symbols)).to(symbols)
    symbols, last_fields = symbols.flatten(), torch.from_numpy(code.last_fields).to(matrix.device)
    ranks = look_up(rank_of_symbol, symbols)
    reached = [(ranks >= least).nonzero().flatten() for least in (3, 6)]
    tiers = (
        pack_fields(ranks.clamp(max=ONWARD).view(-1, GROUP)[:, FIRST_ORDER], 2),
        pack_fields((ranks[reached[0]] - 3).clamp(max=ONWARD), 2),
        pack_fields(look_up(last_fields, symbols[reached[1]]), code.last_bits),
    )
    blocks = torch.arange(0, len(ranks) + 1, BLOCK, device=matrix.device)
    before = torch.stack([torch.searchsorted(places, blocks) for places in reached])
    return layout.assemble(code, planes.with_planes(stored, shared), tiers, before)


def decode(plan: Plan, payloads: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    sections, last_bits = plan.views(payloads), layout.last_bits_of(plan)
    table, tail = sections["table"].view(torch.uint8), sections["tail"]
    second_start, last_start = sections["tier_bases"][:, 0].tolist()

    fields = unpack_fields(sections["first"], 2).view(-1, GROUP)
    first = fields[:, [FIRST_ORDER.index(i) for i in range(GROUP)]].flatten()
    second = unpack_fields(tail, 2)[second_start:][: int((first == ONWARD).count_nonzero())]
    last = unpack_fields(tail, last_bits)[last_start:][: int((second == ONWARD).count_nonzero())]

    symbols = look_up(table[8:], last) if last_bits == 4 else last
    symbols = look_up(table[4:8], second).masked_scatter(second == ONWARD, symbols)
    symbols = look_up(table[:4], first).masked_scatter(first == ONWARD, symbols)
    raw_bits, bits = layout.raw_bits_of(plan), torch.empty_like(out, dtype=torch.int16)
    put_together(symbols, sections, raw_bits, bits)
    stored = planes.stored_bits(bits, sections, raw_bits).view(layout.stored_dtype_of(plan))
    as_bits(out).copy_(as_bits(stored.to(out.dtype)))
