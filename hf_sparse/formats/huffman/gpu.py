"""`huffman` in Triton.

A program owns a block of segments, and each of its threads decodes one of them, 64 symbols at a
time. The symbols then change hands through shared memory, while they are still one byte each, so
that the raw bytes are loaded and the weights stored in whole lines.
"""

import torch
import triton
import triton.language as tl

from hf_sparse.bits.instructions import funnel_left, look_up, pick_bytes, slide_words, stack
from hf_sparse.bits.launch import launch
from hf_sparse.bits.segments import segments_per_tile
from hf_sparse.bits.tiling import (
    SEGMENT,
    load_starts,
    locate_block,
    plan_blocks,
    segment_items,
)
from hf_sparse.formats.huffman import code

HEAD_BITS = tl.constexpr(code.HEAD_BITS)
STEP = tl.constexpr(64)

# The interpreter's time goes by the number of programs, hardly by their size.
_BLOCK = 512 if triton.knobs.runtime.interpret else 64


@triton.jit
def _next_entry(
    table_ptr: tl.tensor, fold: tl.tensor, window: tl.tensor, LIMIT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The table entry for the code at the top of `window`, and the window without that code."""
    head = (window >> 32 - HEAD_BITS).to(tl.int32)
    entry = look_up(table_ptr, tl.maximum(head, (window >> 32 - LIMIT).to(tl.int32) - fold))
    return entry, funnel_left(window, window, entry)


@triton.jit
def _decode_step(
    table_ptr: tl.tensor,
    fold: tl.tensor,
    words_ptr: tl.tensor,
    reader: tl.tuple,
    LIMIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """Each thread's next STEP symbols, four to a word, and its reader after them."""
    position, index, high, low = reader
    words: tl.tuple = ()
    pair = position
    for i in tl.static_range(STEP // 2):
        if LIMIT > 8 or i % 2 == 0:
            window = funnel_left(high, low, position)
            refilled_at = position
        first, window = _next_entry(table_ptr, fold, window, LIMIT)
        second, window = _next_entry(table_ptr, fold, window, LIMIT)
        # Only the low bits of the position count, so the symbols above the lengths do no harm.
        position += first + second
        if LIMIT > 8 or i % 2 == 1:
            crossed = (position ^ refilled_at) & 32
            index, high, low = slide_words(words_ptr, index, high, low, crossed)
        previous, pair = pair, pick_bytes(first, second, 0x0051)
        if i % 2 == 1:
            words = words + (pick_bytes(previous, pair, 0x5410),)
    return tl.reshape(stack(words, 4), (position.shape[0], STEP // 4)), (position, index, high, low)


@triton.jit
def merge_bytes(symbols: tl.tensor, raw: tl.tensor) -> tl.tensor:
    """Words of four symbols and of four raw bytes, to twice as many words of two bf16."""
    difference = (symbols ^ raw) & 0x80808080
    high, low = symbols ^ difference, raw ^ difference
    pairs = tl.join(pick_bytes(low, high, 0x5140), pick_bytes(low, high, 0x7362))
    return tl.reshape(pairs, (symbols.shape[0], 2 * symbols.shape[1]))


@triton.jit(do_not_specialize=["rows"])
def _huffman_decode_kernel(
    raw_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    table_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    bases_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    LIMIT: tl.constexpr,
    PER_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    DOWN: tl.constexpr,
) -> None:
    """`cols` is a multiple of four, and `out_ptr` addresses pairs of weights."""
    row, col, numbers = locate_block(rows, cols, BLOCK, DOWN)
    starts = load_starts(offsets_ptr, bases_ptr, numbers, PER_TILE)
    words_ptr = codes_ptr + (starts >> 5)
    reader = (
        starts.to(tl.uint32),
        tl.zeros((BLOCK,), tl.int32),
        tl.load(words_ptr).to(tl.uint32),
        tl.load(words_ptr + 1).to(tl.uint32),
    )
    fold = tl.load(table_ptr + (1 << LIMIT)).to(tl.int32)
    steps = tl.cdiv(tl.minimum(cols - col, SEGMENT).to(tl.int32), STEP)
    step = 0
    while step < steps:
        symbols, reader = _decode_step(table_ptr, fold, words_ptr, reader, LIMIT)
        # Two raw words a thread make the 16 bytes that it can store at once.
        quads = tl.max_contiguous(step * (STEP // 4) + tl.arange(0, STEP // 4), 2)
        at, inside = segment_items(raw_ptr, rows, cols // 4, row, col, quads, 4, BLOCK, DOWN)
        weights = merge_bytes(symbols, tl.load(at, mask=inside).to(tl.uint32))
        pairs = step * (STEP // 2) + tl.arange(0, STEP // 2)
        at, inside = segment_items(out_ptr, rows, cols // 2, row, col, pairs, 2, BLOCK, DOWN)
        tl.store(at, weights.to(tl.int32), mask=inside)
        step += 1


def encode(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Encodes on the CPU, which needs no temporaries on a device that may be nearly full."""
    from hf_sparse.formats.huffman.cpu_encode import encode as encode_on_cpu

    return tuple(payload.to(matrix.device) for payload in encode_on_cpu(matrix.cpu()))


def decode(
    raw: torch.Tensor,
    codes: torch.Tensor,
    table: torch.Tensor,
    offsets: torch.Tensor,
    bases: torch.Tensor,
    out: torch.Tensor,
) -> None:
    rows, cols = out.shape
    padded = out if cols % 4 == 0 else out.new_empty((rows, 4 * raw.shape[1]))
    limit = code.limit_of(table)
    programs, down = plan_blocks(rows, cols, _BLOCK)
    launch(
        _huffman_decode_kernel,
        programs,
        raw,
        codes,
        table,
        offsets,
        bases,
        padded.view(torch.int32),
        rows,
        padded.shape[1],
        LIMIT=limit,
        PER_TILE=segments_per_tile(limit),
        BLOCK=_BLOCK,
        DOWN=down,
        num_warps=2,
    )
    if padded is not out:
        out.view(torch.int16).copy_(padded.view(torch.int16)[:, :cols])
