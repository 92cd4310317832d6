"""Decodes a whole `huffman` matrix whose rows have no padding, as one stream of weights.

A warp takes the 2048 weights that follow an entry of the index, and each thread four words of the
first tier. So nothing is counted twice, and one compiled kernel serves every shape.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from hf_sparse.bits.views import as_bits, ceil_div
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
from hf_sparse.kernels.on_gpu.launch import launch
from hf_sparse.kernels.on_gpu.loads import THREADS, load_words
from hf_sparse.kernels.on_gpu.sections import locate, pointers_to
from hf_sparse.kernels.plans import PLANS_KEPT, Plan

WARPS = tl.constexpr(THREADS.value // 32)
WEIGHTS = tl.constexpr(WARPS.value * layout.BLOCK)  # Those of one program.


@triton.jit
def _items(COUNT: tl.constexpr, PER_THREAD: tl.constexpr) -> tl.tensor:
    """The numbers of a program's items, with a row for each block."""
    within = tl.max_contiguous(tl.arange(0, COUNT), PER_THREAD)
    return tl.arange(0, WARPS)[:, None] * COUNT + within[None, :]


@triton.jit
def _positions(field: tl.tensor, counts: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """For each word of a block, its position in a tier from the word that has `field`."""
    before = (tl.cumsum(counts, axis=1) - counts).to(tl.int32)
    return (BITS * field & 31).to(tl.int32) + BITS * before


@triton.jit(do_not_specialize=["words"])
def _decode_stream_kernel(
    out_ptr: tl.tensor,
    payloads: tl.tuple,
    offsets: tl.tuple,
    words: tl.tensor,
    KINDS: tl.constexpr,
    LAST_BITS: tl.constexpr,
    RAW_BITS: tl.constexpr,
) -> None:
    """`words` is the length of the first tier."""
    sections = pointers_to(payloads, offsets, KINDS)
    tail_ptr, _, first_ptr, raw_ptr, table_ptr, offsets_ptr, bases_ptr = sections
    tail_ptr, program = tail_ptr.to(tl.pointer_type(tl.uint32)), tl.program_id(0).to(tl.int64)
    groups = tl.minimum(words - program * (WEIGHTS // GROUP), WEIGHTS // GROUP).to(tl.int32)

    # Whole vectors are loaded, since the section is padded to 16 bytes. The padding is not counted.
    at = _items(BLOCK // GROUP, 4)
    first = tl.load(
        first_ptr + program * (WEIGHTS // GROUP) + at, at < tl.cdiv(groups, 4) * 4, other=0
    )
    first = tl.where(at < groups, first, 0)
    raw_ptr += program * (WEIGHTS * RAW_BITS // 32)
    if RAW_BITS == 8:
        at = _items(BLOCK // 4, 2)
        raw = tl.load(raw_ptr + at, at < 4 * groups, other=0)
    else:
        at = _items(BLOCK // 8, 1)
        raw = load_7_bits(raw_ptr, at, at < 2 * groups)

    block = tl.minimum(program * WARPS + tl.arange(0, WARPS)[:, None], words // (BLOCK // GROUP))
    second_field, last_field = index_entry(offsets_ptr, bases_ptr, words, block)
    counts = count_onward(first)
    second = read_second(tail_ptr + (2 * second_field >> 5), _positions(second_field, counts, 2))
    last = _positions(last_field, count_onward_below(second, 2 * counts), LAST_BITS)
    last_ptr, table = tail_ptr + (LAST_BITS * last_field >> 5), load_words(table_ptr, 6)
    tile = merge(symbols_of(first, second, last_ptr, last, table, LAST_BITS), raw, RAW_BITS)

    out_ptr += program * WEIGHTS
    at = _items(BLOCK, 8)
    tl.store(out_ptr + at, tile, at < groups * GROUP)
    # To the escapes, the program's weights are rows of one group each.
    width = tl.cast(GROUP, tl.int32)
    write_escapes(sections, program * (WEIGHTS // GROUP), groups, width, 0, width, out_ptr)


def decode_stream(plan: Plan, payloads: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    programs, sizes, options = _arrange(plan)
    launch(_decode_stream_kernel, programs, as_bits(out), tuple(payloads), *sizes, **options)


@functools.lru_cache(PLANS_KEPT)
def _arrange(plan: Plan) -> tuple[int, tuple[tuple[int, ...], int], Mapping[str, Any]]:
    """The number of programs, and the kernel's sizes and constants."""
    weights, (offsets, kinds) = math.prod(plan.matrix.shape), locate(plan, TYPES)
    options = {
        "KINDS": kinds,
        "LAST_BITS": layout.last_bits_of(plan),
        "RAW_BITS": layout.raw_bits_of(plan),
        "num_warps": WARPS.value,
    }
    return ceil_div(weights, WEIGHTS.value), (offsets, weights // GROUP.value), options
