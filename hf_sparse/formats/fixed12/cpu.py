"""`fixed12` in numba. One byte shuffle looks up a vector of codes."""

import numpy as np
import torch

from hf_sparse.formats.fixed12.layout import choose_codes
from hf_sparse.kernels.exponents import GROUP, SWAPPED_BITS
from hf_sparse.kernels.on_cpu.decoders import COLS, RowDecoder, Source, section
from hf_sparse.kernels.on_cpu.intrinsics import prefetch
from hf_sparse.kernels.on_cpu.merging import look_up_nibbles, merge_one, store_merged, write_escapes
from hf_sparse.kernels.on_cpu.processor import VECTOR_BYTES
from hf_sparse.kernels.on_cpu.splitting import (
    SPARE_SYMBOLS,
    count_classes,
    pack_nibbles,
    take_apart,
)
from hf_sparse.kernels.on_cpu.threads import inner_kernel
from hf_sparse.kernels.on_cpu.vectors import BYTES, load, load_sixteens
from hf_sparse.kernels.plans import Sections

u64 = np.uint64  # Unsigned indices spare numba its check for negative ones.

_SECTIONS = "codes", "table", "raw", "tail", "escape_starts"
_CODES, _TABLE, _RAW, _TAIL, _ESCAPE_STARTS = range(len(_SECTIONS))

_SWAPPED = SWAPPED_BITS[8]
_AHEAD = 4096  # How many weights ahead to ask for memory.


def encode(matrix: torch.Tensor) -> Sections:
    coded, code_of_symbol, table = choose_codes(count_classes(matrix))
    symbols, shared = take_apart(matrix, coded, 8, 0)
    codes = pack_nibbles(symbols[:-SPARE_SYMBOLS], code_of_symbol).view(np.int32)
    return {**shared, "codes": torch.from_numpy(codes).view(len(matrix), -1), "table": table}


@inner_kernel
def _decode_run(codes: np.ndarray, table: np.ndarray, raw: np.ndarray, out: np.ndarray) -> None:
    entries = load_sixteens(table, 0, 0)
    for line in range(len(out) // 64):
        prefetch(raw, 64 * line + _AHEAD)
        prefetch(codes, 32 * line + _AHEAD // 2)
        for part in range(64 // VECTOR_BYTES):
            at = 64 * line + VECTOR_BYTES * part
            symbols = look_up_nibbles(entries, codes, at >> 1)
            store_merged(symbols, load(raw, at, BYTES), _SWAPPED, out, at)
    for at in range(len(out) // 64 * 64, len(out)):
        symbol = table[u64(codes[u64(at >> 1)] >> 4 * (at & 1) & 0x0F)]
        out[u64(at)] = merge_one(symbol, raw[u64(at)], _SWAPPED)


@inner_kernel
def _decode_rows(
    source: Source, first: int, count: int, out: np.ndarray, scratch: np.ndarray
) -> None:
    codes, raw = section(source, _CODES, np.uint8), section(source, _RAW, np.uint8)
    table, cols = section(source, _TABLE, np.uint8), source[0][COLS]
    width = cols + -cols % GROUP
    rows = count if width == cols else 1  # Rows without padding make one run.
    for row in range(0, count, rows):
        at = (first + row) * width
        _decode_run(codes[at >> 1 :], table, raw[at:], out[row * cols : (row + rows) * cols])
    starts = section(source, _ESCAPE_STARTS, np.int64)
    write_escapes(section(source, _TAIL, np.int64), starts, first * cols, out)


DECODER = RowDecoder(_decode_rows, _SECTIONS, ("codes", "raw"))
decode = DECODER.decode
