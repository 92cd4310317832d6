"""Counts the chosen Huffman layout beside its rivals, as benchmarks.kernel_counts does.

The rivals hold the same codes, and differ in the table and the length of a segment.
They take only shapes that fill their blocks.
"""

import torch
import triton
import triton.language as tl

from benchmarks.kernel_counts import HEADER, count, count_format, parse_weight
from hf_sparse.bits.instructions import funnel_left, look_up, pick_bytes, slide_words, stack
from hf_sparse.bits.segments import build_index
from hf_sparse.formats import compress
from hf_sparse.formats.huffman.gpu import merge_bytes

LANES = tl.constexpr(64)
PER_TILE = tl.constexpr(32)


@triton.jit
def _rival_kernel(
    raw_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    table_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    bases_ptr: tl.tensor,
    out_ptr: tl.tensor,
    steps: tl.tensor,
) -> None:
    segment = tl.program_id(0) * LANES + tl.arange(0, LANES)
    start = tl.load(bases_ptr + segment // PER_TILE) + tl.load(offsets_ptr + segment).to(tl.uint16)
    words_ptr = codes_ptr + (start >> 5)
    position, index = start.to(tl.uint32), segment * 0
    high, low = tl.load(words_ptr).to(tl.uint32), tl.load(words_ptr + 1).to(tl.uint32)
    step = 0
    while step < steps:
        words = ()
        for _ in tl.static_range(16):
            window, before, entries = funnel_left(high, low, position), position, ()
            for _ in tl.static_range(4):
                entry = look_up(table_ptr, (window >> 24).to(tl.int32))
                window = funnel_left(window, window, entry)
                position += entry
                entries = entries + (entry,)
            index, high, low = slide_words(words_ptr, index, high, low, (position ^ before) & 32)
            pairs = (
                pick_bytes(entries[0], entries[1], 0x51),
                pick_bytes(entries[2], entries[3], 0x51),
            )
            words = words + (pick_bytes(pairs[0], pairs[1], 0x5410),)
        symbols = tl.reshape(stack(words, 4), (LANES, 16))
        run = (segment * steps + step)[:, None]
        at = run * 16 + tl.max_contiguous(tl.arange(0, 16), 2)[None, :]
        weights = merge_bytes(symbols, tl.load(raw_ptr + at).to(tl.uint32))
        tl.store(out_ptr + run * 32 + tl.arange(0, 32)[None, :], weights.to(tl.int32))
        step += 1


def count_rival(name: str, weight: torch.Tensor, segment: int) -> str:
    parts = compress(weight, "huffman").payloads
    windows = torch.arange(256)
    table = parts["table"][torch.maximum(windows >> 3, windows - parts["table"][-1])]
    lengths = torch.zeros(256, dtype=torch.long)
    lengths[table.long() >> 8 & 0xFF] = table.long() & 0xFF
    bits = weight.view(torch.int16).long()
    sizes = lengths[bits >> 8 & 0x7F | bits & 0x80].view(-1, segment).sum(1)
    # The codes are the chosen layout's, whose tiles of 8192 weights start on a word.
    in_tile = sizes.view(-1, 8192 // segment)
    starts = (parts["bases"][:, None] + in_tile.cumsum(1) - in_tile).flatten()
    offsets, bases, _ = build_index(starts.diff(append=starts[-1:]), PER_TILE.value)
    payloads = parts["raw"], parts["codes"], table, offsets, bases

    def decode() -> torch.Tensor:
        out = torch.empty_like(weight)
        grid = (len(offsets) // LANES.value,)
        _rival_kernel[grid](*payloads, out.view(torch.int32), segment // 64, num_warps=2)
        return out

    return count(name, decode, weight, sum(payload.nbytes for payload in payloads), 64)


if __name__ == "__main__":
    weight = parse_weight(__doc__)
    print(HEADER)
    print(count_format("huffman", weight))
    print(count_rival("flat table", weight, 256))
    print(count_rival("flat table, segments of 64", weight, 64))
