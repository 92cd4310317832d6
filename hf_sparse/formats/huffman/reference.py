"""`huffman` in plain PyTorch: the specification that the kernels are tested against."""

from collections.abc import Sequence

import torch

from hf_sparse.formats.huffman.code import build_code, limit_of
from hf_sparse.formats.huffman.layout import PER_TILE, code_words
from hf_sparse.kernels.exponents import count_symbols, put_together, take_apart
from hf_sparse.kernels.segments import SEGMENT, build_index, segment_starts, starts_of

_HALF = 0xFFFFFFFF  # Working in half words lets any code lie within one int64.


def encode(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    code = build_code(count_symbols(matrix))
    symbols, *shared = take_apart(matrix, code.coded)
    lengths, values, table = (
        torch.from_numpy(array).to(matrix.device)
        for array in (code.lengths, code.values, code.table)
    )
    positions = starts_of(lengths[symbols])
    placed = (values[symbols] << 64 - positions % 32 - lengths[symbols]).flatten()
    halves = positions.new_zeros(2 * code_words(int(lengths[symbols].sum())))
    # Codes never overlap, so adding them is the same as or-ing.
    halves.index_add_(0, positions.flatten() // 32, placed >> 32 & _HALF)
    halves.index_add_(0, positions.flatten() // 32 + 1, placed & _HALF)
    codes = halves[0::2] << 32 | halves[1::2]
    return codes, table, *build_index(positions[:, ::SEGMENT], PER_TILE), *shared


def decode(payloads: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    codes, table, offsets, bases, raw, escapes, _ = payloads
    rows, cols = out.shape
    limit, entries = limit_of(table), table.long() & 0xFFFF
    halves = torch.stack([codes >> 32, codes], dim=1).flatten() & _HALF
    pairs = halves[:-1] << 32 | halves[1:]
    positions = segment_starts(offsets, bases, PER_TILE)
    symbols = raw.new_zeros((*positions.shape, SEGMENT))
    for i in range(min(cols, SEGMENT)):  # The segments that are this long advance together.
        live = positions[:, : (cols - i - 1) // SEGMENT + 1]
        entry = entries[pairs[live // 32] >> 64 - limit - live % 32 & (1 << limit) - 1]
        symbols[:, : live.shape[1], i] = entry >> 8
        live += entry & 0xFF
    put_together(symbols.view(rows, -1), raw, escapes, out)
