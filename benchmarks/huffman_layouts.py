"""Counts the chosen Huffman layout's decode kernel beside two rivals, as kernel_counts does."""

from unittest import mock

import torch
import triton
import triton.language as tl

from benchmarks.kernel_counts import HEADER, count, count_format, parse_weight
from hf_sparse import compress
from hf_sparse.formats.huffman import code, gpu
from hf_sparse.formats.huffman.layout import PER_TILE
from hf_sparse.kernels.exponents import count_symbols, take_apart
from hf_sparse.kernels.segments import build_index, starts_of

SHORT_SEGMENT = 64


@triton.jit
def _read_short_segment(
    payloads: tl.tuple,
    state: tl.tuple,
    row: tl.tensor,
    places: tl.tensor,
    cols: tl.tensor,
    col: tl.tensor,
    STEP: tl.constexpr,
    EVEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """Starts afresh for each tile, from an index with four times the entries."""
    fresh = gpu.open_rows(payloads, row, places, 4 * cols, 4 * col)
    return gpu.read_tile(payloads, fresh, row, places, cols, col, STEP, EVEN)[0], state


def count_short_segments(weight: torch.Tensor) -> str:
    codes, table, _, _, raw, *escapes = compress(weight, "huffman").ordered_payloads()
    built = code.build_code(count_symbols(weight))
    lengths = torch.from_numpy(built.lengths)[take_apart(weight, built.coded)[0]]
    payloads = codes, table, *build_index(starts_of(lengths)[:, ::SHORT_SEGMENT], PER_TILE), raw
    reader = gpu.READER._replace(read=_read_short_segment)

    def decode() -> torch.Tensor:
        out = torch.empty_like(weight)
        reader.decode((*payloads, code.limit_of(table)), tuple(escapes), out)
        return out

    nbytes = sum(payload.nbytes for payload in (*payloads, *escapes))
    return count("segments of 64", decode, weight, weight.numel(), nbytes, SHORT_SEGMENT)


if __name__ == "__main__":
    weight = parse_weight(__doc__)
    print(HEADER)
    print(count_format("huffman", weight).replace("huffman decode", "chosen"))
    with mock.patch.object(code, "USUAL_LIMIT", code.LONGEST_LIMIT):
        print(count_format("huffman", weight).replace("huffman decode", "8-bit codes"))
    print(count_short_segments(weight))
