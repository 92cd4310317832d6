"""Turns a format's tile reader into its two Triton kernels: decode, and the fused product.

A program owns a block of rows and one split of the columns, which starts on a segment, and walks
through it a tile at a time. The splits follow from the matrix's shape alone, and their float32
sums are added in order by a second kernel, so a product has the same bits on every run. Nothing
is tuned or waited for, so both kernels can be captured in a CUDA graph.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from hf_sparse.bits.views import as_bits, ceil_div
from hf_sparse.kernels.on_gpu.exponents import multiply_escapes, write_escapes
from hf_sparse.kernels.on_gpu.launch import launch
from hf_sparse.kernels.on_gpu.loads import THREADS, down_rows
from hf_sparse.kernels.on_gpu.products import add_splits, dot
from hf_sparse.kernels.runs import Runs
from hf_sparse.kernels.segments import SEGMENT, segments_per_row

_PROGRAMS = 1024  # About eight for each of an H100's 132 multiprocessors, in turn or at once.
_LEAST_BATCH = 8  # A tensor core's narrowest operand.

Arguments = tuple[torch.Tensor | int, ...]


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
    escapes: tl.tuple,
    runs: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    span: tl.tensor,
    splits: tl.tensor,
    OPEN: tl.constexpr,
    READ: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """With `runs`, as in kernels/runs.py, `rows` is the height of one."""
    program = tl.program_id(0)
    if len(runs) > 0:
        height_of_run, per_run = rows, tl.cdiv(rows, ROWS) * splits
        source, place = tl.load(runs[0] + program // per_run), tl.load(runs[1] + program // per_run)
        program, skipped, out_skipped = program % per_run, source * rows, place * rows
        if not COLS:  # Otherwise the last run is whole too.
            rows = tl.minimum(rows, runs[2] - skipped).to(tl.int32)
        if (
            (source < 0)
            | (source >= tl.cdiv(runs[2], height_of_run))
            | (program // splits * ROWS >= rows)
        ):
            return
    sizes = rows, cols, span, splits
    row, height, places, cols, first, end = _own_block(program, sizes, ROWS, COLS, WIDE)
    out_ptr += row * cols
    if len(runs) > 0:
        row += skipped
        out_ptr += out_skipped * cols
    state = OPEN(payloads, row, places, cols, first)
    col = first
    while col < end:
        col = tl.multiple_of(col, STEP)
        tile, state = READ(payloads, state, row, places, cols, col, STEP, COLS > 0)
        at = down_rows(out_ptr + col + tl.arange(0, STEP)[None, :], places, cols, STEP // 8)
        if COLS:
            tl.store(at, tile)
        else:
            tl.store(at, tile, mask=(tl.arange(0, STEP) < cols - col)[None, :])
        col += STEP
    if len(escapes) > 0:
        write_escapes(escapes, row, height, cols, first, end, out_ptr)


@triton.jit(do_not_specialize=["batch", "rows", "splits"])
def _multiply_kernel(
    x_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    payloads: tl.tuple,
    escapes: tl.tuple,
    batch: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    span: tl.tensor,
    splits: tl.tensor,
    OPEN: tl.constexpr,
    READ: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
    BATCH: tl.constexpr,
) -> None:
    sizes = rows, cols, span, splits
    row, height, places, cols, col, end = _own_block(tl.program_id(0), sizes, ROWS, COLS, WIDE)
    state = OPEN(payloads, row, places, cols, col)
    items = tl.arange(0, BATCH)[None, :]
    at = items * cols + tl.arange(0, STEP)[:, None]
    sums = tl.zeros((ROWS, BATCH), tl.float32)
    while col < end:
        col = tl.multiple_of(col, STEP)
        tile, state = READ(payloads, state, row, places, cols, col, STEP, COLS > 0)
        wanted = items < batch
        if not COLS:  # Past a row's end a reader may give NaN, which a zero would not cancel.
            inside = tl.arange(0, STEP) < cols - col
            tile, wanted = tl.where(inside[None, :], tile, 0), wanted & inside[:, None]
        sums = dot(tile, tl.load(x_ptr + col + at, mask=wanted, other=0), sums)
        col += STEP
    split = tl.program_id(0) % splits
    if len(escapes) > 0:
        sums = multiply_escapes(escapes, row, height, cols, split, splits, x_ptr, batch, sums)
    place = tl.arange(0, ROWS)[:, None]
    at_sums = (split * batch + items).to(tl.int64) * rows + row + place
    tl.store(sums_ptr + at_sums, sums, mask=(items < batch) & (place < height))


class TileReader(NamedTuple):
    """A format's two jitted functions, and the tile that suits them.

    `open(payloads, row, places, cols, col)` gives a state. From it,
    `read(payloads, state, row, places, cols, col, STEP, EVEN)` gives the [rows, step] weights at
    `row + places` and `col` as integers, and the next state. EVEN says that all tiles are whole.
    """

    open: Any
    read: Any
    rows: int
    ragged_rows: int  # As many as the registers allow where the matrix is not all whole tiles.
    step: int

    def decode(
        self, payloads: Arguments, escapes: Arguments, out: torch.Tensor, runs: Runs | None = None
    ) -> None:
        programs, sizes, options = self.plan(len(out), out.shape[1], runs)
        chosen = (runs.sources, runs.places, runs.rows) if runs else ()
        options["tight"] = runs is not None
        launch(_decode_kernel, programs, as_bits(out), payloads, escapes, chosen, *sizes, **options)

    def multiply(
        self,
        payloads: Arguments,
        escapes: Arguments,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        rows: int,
    ) -> torch.Tensor:
        batch = x.numel() // x.shape[-1]
        programs, sizes, options = self.plan(rows, x.shape[-1])
        options["BATCH"] = max(_LEAST_BATCH, triton.next_power_of_2(batch))
        sums = x.new_empty((sizes[-1], *x.shape[:-1], rows), dtype=torch.float32)
        launch(_multiply_kernel, programs, x, sums, payloads, escapes, batch, *sizes, **options)
        return add_splits(sums, bias, x.dtype)

    def plan(
        self, rows: int, cols: int, runs: Runs | None = None
    ) -> tuple[int, tuple[int, ...], dict[str, Any]]:
        """The number of programs, and the kernels' sizes and constants, for this shape."""
        # Ragged tiles take an address for each row, and unaligned ones for each weight.
        total, rows = (runs.rows, runs.height) if runs else (rows, rows)
        is_whole = rows % self.rows == 0 and total % rows == 0 and cols % self.step == 0
        is_low = cols % 16 != 0 or (runs is not None and rows < self.ragged_rows)
        height = self.rows if is_whole else self.rows // 4 if is_low else self.ragged_rows
        blocks = ceil_div(rows, height) * (len(runs.sources) if runs else 1)
        span = SEGMENT * ceil_div(segments_per_row(cols), ceil_div(_PROGRAMS, blocks))
        splits = ceil_div(cols, span)
        options = {
            "OPEN": self.open,
            "READ": self.read,
            "ROWS": height,
            "STEP": self.step,
            # For whole tiles the width is compiled in, which saves masks and address arithmetic.
            "COLS": cols if is_whole else 0,
            "WIDE": self.rows * (cols + SEGMENT) >= 1 << 31,  # Offsets within a block need 64 bits.
            "num_warps": THREADS.value // 32,
        }
        return blocks * splits, (rows, cols, span, splits), options
