"""Decodes a whole `huffman` matrix whose rows have no padding, as one stream of weights.

A warp takes the block of 2048 weights that follows an entry of the index, and each thread four
words of its first tier. So nothing is counted twice, and one compiled kernel serves every shape.
"""

import functools
import math

import triton
import triton.language as tl

from hf_sparse.bits.views import ceil_div
from hf_sparse.formats.huffman import layout
from hf_sparse.formats.huffman.gpu_rows import TYPES
from hf_sparse.formats.huffman.gpu_tiers import (
    BLOCK,
    count_onward,
    count_onward_below,
    index_entry,
    read_second,
    symbols_of,
)
from hf_sparse.kernels.on_gpu.exponents import GROUP, load_7_bits, merge, write_escapes
from hf_sparse.kernels.on_gpu.instructions import halves
from hf_sparse.kernels.on_gpu.launch import Launch
from hf_sparse.kernels.on_gpu.loads import THREADS, load_words
from hf_sparse.kernels.on_gpu.sections import locate, pointers_to
from hf_sparse.kernels.plans import PLANS_KEPT, Plan

BLOCKS = tl.constexpr(8)  # Two for each warp, which share the cost of starting a program.
WEIGHTS = tl.constexpr(BLOCKS.value * layout.BLOCK)  # Those of one program.
STORES = tl.constexpr(WEIGHTS.value // (8 * THREADS.value))  # A thread stores eight at once.


@triton.jit
def _items(ROWS: tl.constexpr, COUNT: tl.constexpr, PER_THREAD: tl.constexpr) -> tl.tuple:
    """For rows of COUNT items: each item's place in its row, and where each row starts.

    Added to a pointer one after the other, they leave a thread one address for all its rows.
    """
    within = tl.max_contiguous(tl.arange(0, COUNT), PER_THREAD)
    return within[None, :], tl.arange(0, ROWS)[:, None] * COUNT


@triton.jit
def _positions(field: tl.tensor, counts: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """For each word of a block, its position in a tier from the word that has `field`."""
    before = (tl.cumsum(counts, axis=1) - counts).to(tl.int32)
    return (BITS * field & 31).to(tl.int32) + BITS * before


@triton.jit(do_not_specialize=["words"])
def _decode_stream_kernel(
    out_ptr: tl.tensor,
    data_ptr: tl.tensor,
    other_ptr: tl.tensor,
    offsets: tl.tuple,
    words: tl.tensor,
    KINDS: tl.constexpr,
    LAST_BITS: tl.constexpr,
    RAW_BITS: tl.constexpr,
) -> None:
    """`words` is the length of the first tier."""
    sections = pointers_to((data_ptr, other_ptr), offsets, KINDS)
    tail_ptr, _, first_ptr, raw_ptr, table_ptr, offsets_ptr, bases_ptr, _ = sections
    tail_ptr, program = tail_ptr.to(tl.pointer_type(tl.uint32)), tl.program_id(0).to(tl.int64)
    groups = tl.minimum(words - program * (WEIGHTS // GROUP), WEIGHTS // GROUP).to(tl.int32)

    # Whole vectors are loaded, since the section is padded to 16 bytes. The padding is not counted.
    at, start = _items(BLOCKS, BLOCK // GROUP, 4)
    first_ptr += program * (WEIGHTS // GROUP)
    first = tl.load(first_ptr + at + start, at + start < tl.cdiv(groups, 4) * 4)
    first = tl.where(at + start < groups, first, 0)

    block = tl.minimum(program * BLOCKS + tl.arange(0, BLOCKS)[:, None], words // (BLOCK // GROUP))
    second_field, last_field = index_entry(offsets_ptr, bases_ptr, words, block)
    counts = count_onward(first)
    second = read_second(tail_ptr + (2 * second_field >> 5), _positions(second_field, counts, 2))
    last = _positions(last_field, count_onward_below(second, 2 * counts), LAST_BITS)
    last_ptr, table = tail_ptr + (LAST_BITS * last_field >> 5), load_words(table_ptr, 6)
    symbols = symbols_of(first, second, last_ptr, last, table, LAST_BITS)

    # Triton keeps the layout of the last load, so only the symbols change threads.
    raw_ptr += program * (WEIGHTS * RAW_BITS // 32)
    if RAW_BITS == 8:
        at, start = _items(STORES, 2 * THREADS, 2)
        raw = tl.load(raw_ptr + at + start, at < 4 * groups - start)
    else:
        at, start = _items(STORES, THREADS, 1)
        raw = load_7_bits(raw_ptr, at + start, at < 2 * groups - start)
    tile = halves(merge(tl.reshape(symbols, raw.shape), raw, RAW_BITS))

    out_ptr += program * WEIGHTS
    at, start = _items(STORES, 8 * THREADS, 8)
    tl.store(out_ptr + at + start, tile, at < groups * GROUP - start)
    # To the escapes, the program's weights are rows of one group each.
    width = tl.cast(GROUP, tl.int32)
    write_escapes(sections, program * (WEIGHTS // GROUP), groups, width, 0, width, out_ptr)


@functools.lru_cache(PLANS_KEPT)
def stream_decoder(plan: Plan) -> Launch:
    """It takes the output and the two payloads."""
    weights, (offsets, kinds) = math.prod(plan.matrix.shape), locate(plan, TYPES)
    return Launch(
        _decode_stream_kernel,
        ceil_div(weights, WEIGHTS.value),
        offsets,
        weights // GROUP.value,
        KINDS=kinds,
        LAST_BITS=layout.last_bits_of(plan),
        RAW_BITS=layout.raw_bits_of(plan),
        num_warps=THREADS.value // 32,
        writes_bits=True,
        is_crowded=layout.last_bits_of(plan) == 8,
    )
