"""What `huffman`'s decoders rely on, so that none leaves its buffers or fails to end."""

import numpy as np
import torch

from hf_sparse.formats.huffman.code import limit_of
from hf_sparse.formats.huffman.layout import PER_TILE, WORD_BITS, code_words
from hf_sparse.formats.huffman.window import window_at
from hf_sparse.kernels.on_cpu.threads import serial_kernel
from hf_sparse.kernels.segments import SEGMENT

_SPARE_BITS = WORD_BITS * code_words(0)


def find_fault(
    codes: torch.Tensor, table: torch.Tensor, offsets: torch.Tensor, bases: torch.Tensor, cols: int
) -> str | None:
    entries, limit = table.numpy().astype(np.int64), limit_of(table)
    lengths = entries & 0xFF
    if lengths.min() < 1 or lengths.max() > limit:
        return "its table has a code of an impossible length"
    spans = 1 << limit - lengths
    firsts = np.arange(len(entries)) & -spans
    if (entries[firsts] != entries).any() or (np.bincount(firsts)[firsts] != spans).any():
        return "its table is no prefix code"
    end = _end_of_stream(codes.numpy(), lengths, limit, offsets.numpy(), bases.numpy(), cols)
    fits = end >= 0 and code_words(end) == len(codes)
    return None if fits else "its index does not fit its codes"


@serial_kernel
def _end_of_stream(
    codes: np.ndarray,
    lengths: np.ndarray,
    limit: int,
    offsets: np.ndarray,
    bases: np.ndarray,
    cols: int,
) -> int:
    """Or -1. A decoder starts at a segment, and may go on to the end of its row.

    Far from the stream's end even the longest codes keep it inside. Near it, the codes are walked.
    """
    last = WORD_BITS * len(codes) - _SPARE_BITS
    least = most = number = 0  # Where the next segment may start.
    for row in range(offsets.shape[0]):
        for segment in range(offsets.shape[1]):
            base = bases[number // PER_TILE]
            start = base + (offsets[row, segment] & 0xFFFF)
            count = min(SEGMENT, cols - segment * SEGMENT)
            if not (0 <= base <= last and least <= start <= min(most, last)):
                return -1
            least, most, number = start + count, start + count * limit, number + 1
            if start + cols * limit > last or number == offsets.size:
                for _ in range(count):
                    if start > last:
                        return -1
                    window = window_at(codes, np.uint64(start))
                    start += lengths[window >> np.uint64(WORD_BITS - limit)]
                least = most = start
    return most
