"""Reads `huffman` by rows, for the fused product and for runs.

Sixteen threads share 256 weights of a row. A scan of their 3s gives each its place in the second
tier, and another its place in the last. So a warp reads two rows, and its loads touch few lines.
"""

import triton
import triton.language as tl

from hf_sparse.bits.views import round_up
from hf_sparse.formats.huffman import layout
from hf_sparse.formats.huffman.gpu_tiers import (
    BLOCK,
    count_onward,
    count_onward_below,
    index_entry,
    read_second,
    symbols_of,
)
from hf_sparse.kernels.on_gpu.exponents import ESCAPES, GROUP, load_7_bits, merge, padded_words
from hf_sparse.kernels.on_gpu.instructions import add_byte
from hf_sparse.kernels.on_gpu.loads import load_tile, load_words
from hf_sparse.kernels.on_gpu.tiles import TileReader
from hf_sparse.kernels.plans import Plan

TYPES = ESCAPES | dict.fromkeys(("first", "raw", "table"), tl.uint32)
TYPES |= {"tier_offsets": tl.uint16, "tier_bases": tl.int64}

COUNTED_AT_ONCE = tl.constexpr(16)


def _variant(plan: Plan, span: int, is_fused: bool) -> tuple[int, int, bool, int]:
    """Last bits, raw bits, whether splits start between entries, and a thread's raw words.

    A store is best with eight weights in a thread. A product leaves all sixteen where they are.
    """
    width = round_up(plan.matrix.shape[1], GROUP.value)
    between = width % layout.BLOCK != 0 or span % layout.BLOCK != 0
    return layout.last_bits_of(plan), layout.raw_bits_of(plan), between, 4 if is_fused else 2


@triton.jit
def _count_in_words(words_ptr: tl.tensor, starts: tl.tensor, lengths: tl.tensor) -> tl.tensor:
    """For each row, the number of 3s in so many words."""
    counts = tl.zeros((starts.shape[0], COUNTED_AT_ONCE), tl.uint32)
    done, most = 0, tl.max(lengths)
    while done < most:
        at = done + tl.arange(0, COUNTED_AT_ONCE)[None, :]
        counts += count_onward(
            tl.load(words_ptr + starts[:, None] + at, at < lengths[:, None], other=0)
        )
        done += COUNTED_AT_ONCE
    return tl.sum(counts, axis=1).to(tl.int32)


@triton.jit
def _count_in_bits(tail_ptr: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """For each row, the number of 3s between two positions."""
    whole = _count_in_words(tail_ptr, start >> 5, ((end >> 5) - (start >> 5)).to(tl.int32))
    early = count_onward_below(tl.load(tail_ptr + (start >> 5)), (start & 31).to(tl.uint32))
    late = count_onward_below(tl.load(tail_ptr + (end >> 5)), (end & 31).to(tl.uint32))
    return whole - early.to(tl.int32) + late.to(tl.int32)


@triton.jit
def _open_rows(
    sections: tl.tuple,
    rows: tl.tensor,
    row: tl.tensor,
    places: tl.tensor,
    cols: tl.tensor,
    col: tl.tensor,
    VARIANT: tl.constexpr,
) -> tl.tuple:
    """The table, and for each later tier a word near the block and each row's position from it."""
    tail_ptr, _, first_ptr, _, table_ptr, offsets_ptr, bases_ptr = sections
    last_bits: tl.constexpr = VARIANT[0]
    tail_ptr, width = tail_ptr.to(tl.pointer_type(tl.uint32)), padded_words(cols, 2)
    words, start = tl.cast(rows, tl.int64) * width, row * width + (col >> 4)
    block, block_words = start // (BLOCK // GROUP), BLOCK // GROUP
    word = (start % block_words).to(cols.dtype) + places * width
    second_word, last_word = index_entry(offsets_ptr, bases_ptr, words, block)
    second_word, last_word = 2 * second_word >> 5, last_bits * last_word >> 5
    second, last = index_entry(offsets_ptr, bases_ptr, words, block + word // block_words)
    second = (2 * second - 32 * second_word).to(cols.dtype)
    last = (last_bits * last - 32 * last_word).to(cols.dtype)
    second_ptr = tail_ptr + second_word
    if VARIANT[2]:
        skipped = (word & block_words - 1).to(tl.int32)
        passed = 2 * _count_in_words(first_ptr + block * block_words, word - skipped, skipped)
        last += last_bits * _count_in_bits(second_ptr, second, second + passed)
        second += passed
    threads = tl.zeros((1, 16), cols.dtype)
    positions = second[:, None] + threads, last[:, None] + threads
    return load_words(table_ptr, 6), (second_ptr, tail_ptr + last_word), positions


@triton.jit
def _scan(counts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For rows of sixteen, the sum before each and the sum of all, from four exchanges."""
    total = tl.reshape(counts, (counts.shape[0], 2, 2, 2, 2))
    before, thread = tl.zeros_like(total), tl.reshape(tl.arange(0, 16), (1, 2, 2, 2, 2))
    for level in tl.static_range(4):
        both = tl.broadcast_to(tl.sum(total, axis=4 - level, keep_dims=True), total.shape)
        before += (both - total) * (thread >> level & 1)
        total = both
    return tl.reshape(before, counts.shape), tl.reshape(total, counts.shape)


@triton.jit
def _advance(start: tl.tensor, counts: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """Where each thread's fields are, and where its row goes on, if each takes so many.

    A sum that leaves out one of sixteen threads fits a byte, so up to four rows share a scan.
    """
    sharing: tl.constexpr = min(4, counts.shape[0] // 8)
    shape: tl.constexpr = (sharing, counts.shape[0] // sharing, counts.shape[1])
    shifts = 8 * tl.arange(0, sharing)[:, None, None].to(tl.uint32)
    packed = tl.sum(tl.reshape(counts, shape) << shifts, axis=0)
    before, total = _scan(packed)
    others = total - packed
    own = add_byte(tl.reshape(start, shape), before[None, :, :], shifts, BITS)
    end = add_byte(tl.reshape(start, shape), others[None, :, :], shifts, BITS)
    end = tl.reshape(end, counts.shape) + BITS * counts.to(start.dtype)
    return tl.reshape(own, counts.shape), end


@triton.jit
def _read_tile(
    sections: tl.tuple,
    state: tl.tuple,
    row: tl.tensor,
    places: tl.tensor,
    cols: tl.tensor,
    col: tl.tensor,
    STEP: tl.constexpr,
    EVEN: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    first_ptr, raw_ptr = sections[2], sections[3]
    table, tiers, positions = state
    first = load_tile(first_ptr, padded_words(cols, 2), row, places, col >> 4, STEP // 16, 1, EVEN)
    counts = count_onward(first)
    second_position, second_end = _advance(positions[0], counts, 2)
    second = read_second(tiers[0], second_position)
    counts = count_onward_below(second, 2 * counts)
    last_position, last_end = _advance(positions[1], counts, VARIANT[0])
    symbols = symbols_of(first, second, tiers[1], last_position, table, VARIANT[0])
    # Triton keeps the layout of the last load, so at most the symbols change threads.
    if VARIANT[1] == 8:
        width = padded_words(cols, 8)
        raw = load_tile(raw_ptr, width, row, places, col >> 2, STEP // 4, VARIANT[3], EVEN)
    else:
        # Only the stacked formats have seven raw bits, and their rows are one tile each.
        eights = places[:, None] * (STEP // 8) + tl.arange(0, STEP // 8)[None, :]
        raw = load_7_bits(raw_ptr + row * (STEP * 7 // 32), eights, eights >= 0)
    return merge(symbols, raw, VARIANT[1]), (table, tiers, (second_end, last_end))


READER = TileReader(
    _open_rows,
    _read_tile,
    TYPES,
    rows=64,
    ragged_rows=32,
    step=256,
    indexed=layout.BLOCK,
    least_span=1024,
    variant=_variant,
    per_thread=16,
)
