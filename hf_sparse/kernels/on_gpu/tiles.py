"""Turns a format's tile reader into its two Triton kernels: decode, and the fused product.

A program owns a block of rows and one split of the columns, which starts on a segment, and walks
through it a tile at a time. The splits follow from the matrix's shape alone, and their float32
sums are added in order by a second kernel, so a product has the same bits on every run. Nothing
is tuned or waited for, so both kernels can be captured in a CUDA graph.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from hf_sparse.bits.views import as_bits, ceil_div, round_up
from hf_sparse.kernels.on_gpu.exponents import ESCAPES, multiply_escapes, write_escapes
from hf_sparse.kernels.on_gpu.launch import launch
from hf_sparse.kernels.on_gpu.loads import THREADS, down_rows
from hf_sparse.kernels.on_gpu.products import add_splits, dot
from hf_sparse.kernels.on_gpu.sections import Types, locate, pointers_to
from hf_sparse.kernels.plans import PLANS_KEPT, Plan
from hf_sparse.kernels.runs import Runs
from hf_sparse.kernels.segments import SEGMENT, segments_per_row

_PROGRAMS = 1024  # About eight for each of an H100's 132 multiprocessors, in turn or at once.
_LEAST_BATCH = 8  # A tensor core's narrowest operand.
_WIDE_FROM = 1 << 27  # In a block of so many weights, a reader's bit offsets may need 64 bits.


@triton.jit
def _own_block(
    program: tl.tensor, sizes: tl.tuple, ROWS: tl.constexpr, COLS: tl.constexpr, WIDE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The block's first row, height and places; the matrix's width; the first and end column.

    A place is a row's distance from the first. Those past the matrix repeat its last row, so that
    no load needs a mask for them.
    """
    rows, cols, span, splits = sizes
    offset_type: tl.constexpr = tl.int64 if WIDE else tl.int32
    cols = tl.cast(COLS if COLS else cols, offset_type)
    row = (program // splits).to(tl.int64) * ROWS
    height = tl.minimum(rows - row, ROWS).to(tl.int32)
    places = tl.arange(0, ROWS) if COLS else tl.minimum(tl.arange(0, ROWS), height - 1)
    col = (program % splits).to(offset_type) * span.to(offset_type)
    return row, height, places, cols, col, col + tl.minimum(span.to(offset_type), cols - col)


@triton.jit(do_not_specialize=["rows", "splits"])
def _decode_kernel(
    out_ptr: tl.tensor,
    payloads: tl.tuple,
    offsets: tl.tuple,
    runs: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    span: tl.tensor,
    splits: tl.tensor,
    KINDS: tl.constexpr,
    HAS_ESCAPES: tl.constexpr,
    OPEN: tl.constexpr,
    READ: tl.constexpr,
    VARIANT: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """With `runs`, as in kernels/runs.py, `rows` is the height of one."""
    program, all_rows = tl.program_id(0), runs[2] if len(runs) > 0 else rows
    if len(runs) > 0:
        height_of_run, per_run = rows, tl.cdiv(rows, ROWS) * splits
        source, place = tl.load(runs[0] + program // per_run), tl.load(runs[1] + program // per_run)
        program, skipped, out_skipped = program % per_run, source * rows, place * rows
        if not COLS:  # Otherwise the last run is whole too.
            rows = tl.minimum(rows, all_rows - skipped).to(tl.int32)
        if (
            (source < 0)
            | (source >= tl.cdiv(all_rows, height_of_run))
            | (program // splits * ROWS >= rows)
        ):
            return
    sizes = rows, cols, span, splits
    row, height, places, cols, first, end = _own_block(program, sizes, ROWS, COLS, WIDE)
    out_ptr += row * cols
    if len(runs) > 0:
        row += skipped
        out_ptr += out_skipped * cols
    sections = pointers_to(payloads, offsets, KINDS)
    state = OPEN(sections, all_rows, row, places, cols, first, VARIANT)
    col = first
    while col < end:
        col = tl.multiple_of(col, STEP)
        tile, state = READ(sections, state, row, places, cols, col, STEP, COLS > 0, VARIANT)
        at = down_rows(out_ptr + col + tl.arange(0, STEP)[None, :], places, cols, STEP // 8)
        if COLS:
            tl.store(at, tile)
        else:
            tl.store(at, tile, mask=(tl.arange(0, STEP) < cols - col)[None, :])
        col += STEP
    if HAS_ESCAPES:
        write_escapes(sections, row, height, cols, first, end, out_ptr)


@triton.jit
def _by_eights(tile: tl.tensor, PER_THREAD: tl.constexpr) -> tl.tensor:
    """Reorders the columns: every thread's first eight, then every thread's second eight.

    On the way to the tensor cores, neighbouring threads then store to different banks.
    """
    if PER_THREAD == 8:
        return tile
    else:
        parts = tl.reshape(tile, (tile.shape[0], tile.shape[1] // PER_THREAD, PER_THREAD // 8, 8))
        return tl.reshape(tl.permute(parts, (0, 2, 1, 3)), tile.shape)


@triton.jit(do_not_specialize=["batch", "rows", "splits"])
def _multiply_kernel(
    x_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    payloads: tl.tuple,
    offsets: tl.tuple,
    batch: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    span: tl.tensor,
    splits: tl.tensor,
    KINDS: tl.constexpr,
    HAS_ESCAPES: tl.constexpr,
    OPEN: tl.constexpr,
    READ: tl.constexpr,
    VARIANT: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
    BATCH: tl.constexpr,
    PER_THREAD: tl.constexpr,
) -> None:
    sizes = rows, cols, span, splits
    row, height, places, cols, col, end = _own_block(tl.program_id(0), sizes, ROWS, COLS, WIDE)
    sections = pointers_to(payloads, offsets, KINDS)
    state = OPEN(sections, rows, row, places, cols, col, VARIANT)
    items = tl.arange(0, BATCH)[None, :]
    order = tl.reshape(_by_eights(tl.arange(0, STEP)[None, :], PER_THREAD), (STEP,))
    if PER_THREAD > 8:
        order = tl.max_contiguous(tl.multiple_of(order, 8), 8)
    at = items * cols + order[:, None]
    sums = tl.zeros((ROWS, BATCH), tl.float32)
    while col < end:
        col = tl.multiple_of(col, STEP)
        tile, state = READ(sections, state, row, places, cols, col, STEP, COLS > 0, VARIANT)
        tile, wanted = _by_eights(tile, PER_THREAD), items < batch
        if not COLS:  # Past a row's end a reader may give NaN, which a zero would not cancel.
            inside = order < cols - col
            tile, wanted = tl.where(inside[None, :], tile, 0), wanted & inside[:, None]
        sums = dot(tile, tl.load(x_ptr + col + at, mask=wanted, other=0), sums)
        col += STEP
    split = tl.program_id(0) % splits
    if HAS_ESCAPES:
        sums = multiply_escapes(sections, row, height, cols, split, splits, x_ptr, batch, sums)
    place = tl.arange(0, ROWS)[:, None]
    at_sums = (split * batch + items).to(tl.int64) * rows + row + place
    tl.store(sums_ptr + at_sums, sums, mask=(items < batch) & (place < height))


@dataclasses.dataclass(frozen=True, eq=False)
class TileReader:
    """A format's two jitted functions, the sections that they read, and the tile that suits them.

    `open(sections, rows, row, places, cols, col, VARIANT)` gives a state. From it,
    `read(sections, state, row, places, cols, col, STEP, EVEN, VARIANT)` gives the [rows, step]
    weights at `row + places` and `col` as integers, and the next state. EVEN says that all tiles
    are whole. `sections` are pointers, in the order of `types`, which starts with any ESCAPES.
    """

    open: Any
    read: Any
    types: Types
    rows: int
    ragged_rows: int  # As many as the registers allow where the matrix is not all whole tiles.
    step: int
    indexed: int = SEGMENT  # The distance between entries of the index, where opening is cheapest.
    least_span: int = SEGMENT  # The fewest columns for which it is worth opening a row.
    per_thread: int = 8  # How many adjacent weights of a product's tile a thread holds.
    # The format's own constants, from the plan, a split's width and whether the kernel multiplies.
    variant: Callable[[Plan, int, bool], Any] = lambda plan, span, is_fused: 0

    def decode(
        self,
        plan: Plan,
        payloads: Sequence[torch.Tensor],
        out: torch.Tensor,
        runs: Runs | None = None,
    ) -> None:
        shape = (len(runs.sources), runs.height) if runs else None
        programs, offsets, sizes, options = arrange(self, plan, shape, False)
        chosen = (runs.sources, runs.places, runs.rows) if runs else ()
        arguments = tuple(payloads), offsets, chosen, *sizes
        launch(_decode_kernel, programs, as_bits(out), *arguments, **options)

    def multiply(
        self,
        plan: Plan,
        payloads: Sequence[torch.Tensor],
        x: torch.Tensor,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        batch = x.numel() // x.shape[-1]
        programs, offsets, sizes, options = arrange(self, plan, None, True)
        width = max(_LEAST_BATCH, triton.next_power_of_2(batch))
        sums = x.new_empty((sizes[-1], *x.shape[:-1], sizes[0]), dtype=torch.float32)
        arguments = sums, tuple(payloads), offsets, batch, *sizes
        constants = {"BATCH": width, "PER_THREAD": self.per_thread, **options}
        launch(_multiply_kernel, programs, x, *arguments, **constants)
        return add_splits(sums, bias, x.dtype)


@functools.lru_cache(PLANS_KEPT)
def arrange(
    reader: TileReader, plan: Plan, runs: tuple[int, int] | None, is_fused: bool
) -> tuple[int, tuple[int, ...], tuple[int, ...], Mapping[str, Any]]:
    """The number of programs, and the kernel's offsets, sizes and constants.

    `runs` are the number of runs and their height, or None for the whole matrix.
    """
    total, cols = plan.matrix.shape
    count, rows = runs or (1, total)
    # Ragged tiles take an address for each row, and unaligned ones for each weight.
    is_whole = rows % reader.rows == 0 and total % rows == 0 and cols % reader.step == 0
    is_low = cols % 16 != 0 or (runs is not None and rows < reader.ragged_rows)
    height = reader.rows if is_whole else reader.rows // 4 if is_low else reader.ragged_rows
    blocks = ceil_div(rows, height) * count
    span = SEGMENT * ceil_div(segments_per_row(cols), ceil_div(_PROGRAMS, blocks))
    span = max(reader.least_span, min(triton.next_power_of_2(span), round_up(span, reader.indexed)))
    splits = ceil_div(cols, span)
    offsets, kinds = locate(plan, reader.types)
    options = {
        "KINDS": kinds,
        "HAS_ESCAPES": ESCAPES.keys() <= reader.types.keys(),
        "OPEN": reader.open,
        "READ": reader.read,
        "VARIANT": reader.variant(plan, span, is_fused),
        "ROWS": height,
        "STEP": reader.step,
        # For whole tiles the width is compiled in, which saves masks and address arithmetic.
        "COLS": cols if is_whole else 0,
        "WIDE": reader.rows * (cols + SEGMENT) >= _WIDE_FROM,
        "num_warps": THREADS.value // 32,
        "tight": runs is not None or plan.matrix.dtype.itemsize == 4,
    }
    return blocks * splits, offsets, (rows, cols, span, splits), options
