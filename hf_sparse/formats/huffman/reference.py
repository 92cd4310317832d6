"""`huffman` in plain PyTorch: the specification that the kernels are tested against."""

import torch

from hf_sparse.bits.segments import (
    SEGMENT,
    build_index,
    segment_starts,
    segment_sums,
    segments_per_tile,
)
from hf_sparse.formats.huffman.code import HEAD_BITS, build_code, limit_of
from hf_sparse.formats.huffman.layout import WORD_BITS, padding_words


def _swap_top_bits(high: torch.Tensor, low: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    difference = (high ^ low) & 0x80
    return high ^ difference, low ^ difference


def encode(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    rows, cols = matrix.shape
    bits = matrix.view(torch.int16).long()
    symbols, raw_bytes = _swap_top_bits(bits >> 8 & 0xFF, bits & 0xFF)
    raw = torch.nn.functional.pad(raw_bytes.to(torch.uint8), (0, -cols % 4))

    code = build_code(symbols.flatten().bincount(minlength=256).cpu().numpy())
    lengths = torch.from_numpy(code.lengths).to(matrix.device)[symbols]
    values = torch.from_numpy(code.values).to(matrix.device)[symbols]
    per_tile = segments_per_tile(code.limit)
    offsets, bases, total_bits = build_index(segment_sums(lengths), per_tile, WORD_BITS)

    in_row = lengths.cumsum(1) - lengths
    moves = segment_starts(offsets, bases, per_tile) - in_row[:, ::SEGMENT]
    positions = in_row + moves.repeat_interleave(SEGMENT, dim=1)[:, :cols]
    # A code lies within two words. Codes never overlap, so adding them is the same as or-ing.
    pairs = (values << 2 * WORD_BITS - positions % WORD_BITS - lengths).flatten()
    at = positions.flatten() // WORD_BITS
    codes = bits.new_zeros(total_bits // WORD_BITS + padding_words(code.limit))
    codes.index_add_(0, at, pairs >> WORD_BITS & 0xFFFFFFFF)
    codes.index_add_(0, at + 1, pairs & 0xFFFFFFFF)
    table = torch.from_numpy(code.table).to(matrix.device)
    return raw.flatten().view(torch.int32).view(rows, -1), codes.int(), table, offsets, bases


def decode(
    raw: torch.Tensor,
    codes: torch.Tensor,
    table: torch.Tensor,
    offsets: torch.Tensor,
    bases: torch.Tensor,
    out: torch.Tensor,
) -> None:
    rows, cols = out.shape
    limit = limit_of(table)
    words, entries = codes.long() & 0xFFFFFFFF, table.long() & 0xFFFF
    pairs = words[:-1] << WORD_BITS | words[1:]
    positions = segment_starts(offsets, bases, segments_per_tile(limit))
    symbols = raw.new_zeros((*positions.shape, SEGMENT))
    for i in range(min(cols, SEGMENT)):  # All segments advance together.
        unused_bits = 2 * WORD_BITS - limit - positions % WORD_BITS
        window = pairs[positions // WORD_BITS] >> unused_bits & (1 << limit) - 1
        entry = entries[torch.maximum(window >> limit - HEAD_BITS, window - entries[-1])]
        symbols[..., i] = entry >> 8
        positions += entry & 0xFF
    raw_bytes = raw.flatten().view(torch.uint8).view(rows, -1)
    high, low = _swap_top_bits(symbols.view(rows, -1)[:, :cols], raw_bytes[:, :cols])
    out.view(torch.int16).copy_(high << 8 | low)
