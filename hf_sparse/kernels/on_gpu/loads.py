"""Loads for tile readers."""

import triton
import triton.language as tl

from hf_sparse.kernels import segments
from hf_sparse.kernels.on_gpu.instructions import device_function, in_own_register

SEGMENT = tl.constexpr(segments.SEGMENT)
THREADS = tl.constexpr(128)  # Four warps: with fewer, sm_90 cannot use its wider tensor-core path.

# Where a thread loads one item of a matrix, Triton 3.6 puts a warp's threads down a column.
# Each then touches another line. A flat load has only one axis to put them on.
_LOADS_BY_COLUMNS = tl.constexpr(tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8))


@device_function
def load_along_rows(pointers: tl.tensor) -> tl.tensor:
    """One item for each thread, with neighbouring threads in the same row."""
    if _LOADS_BY_COLUMNS:
        return tl.reshape(tl.load(tl.reshape(pointers, pointers.numel)), pointers.shape)
    else:
        return tl.load(pointers)


@triton.jit
def down_rows(
    pointers: tl.tensor, places: tl.tensor, width: tl.tensor, THREADS_PER_ROW: tl.constexpr
) -> tl.tensor:
    """A row of pointers, repeated for each place.

    A thread's rows lie a fixed distance apart. Added by itself, that becomes part of the
    instruction, and the thread needs only one address.
    """
    apart: tl.constexpr = THREADS // THREADS_PER_ROW
    return pointers + (places[:, None] & apart - 1) * width + (places[:, None] & -apart) * width


@triton.jit
def load_tile(
    matrix_ptr: tl.tensor,
    width: tl.tensor,
    row: tl.tensor,
    places: tl.tensor,
    first: tl.tensor,
    ITEMS: tl.constexpr,
    PER_THREAD: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """ITEMS columns from `first` on, with zeros past the matrix's `width`.

    PER_THREAD items make eight weights, which a thread can store at once. With that, nothing
    changes threads between the loads and the store.
    """
    items = tl.max_contiguous(tl.arange(0, ITEMS), PER_THREAD)[None, :]
    pointers = down_rows(
        matrix_ptr + (row * width + first) + items, places, width, ITEMS // PER_THREAD
    )
    if EVEN and PER_THREAD == 1:
        return load_along_rows(pointers)
    elif EVEN:
        return tl.load(pointers)
    elif _LOADS_BY_COLUMNS and PER_THREAD == 1:
        wanted = tl.reshape(tl.broadcast_to(items < width - first, pointers.shape), pointers.numel)
        flat = tl.load(tl.reshape(pointers, pointers.numel), mask=wanted, other=0)
        return tl.reshape(flat, pointers.shape)
    else:
        return tl.load(pointers, mask=items < width - first, other=0)


@triton.jit
def load_words(words_ptr: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """So many consecutive words, each by itself."""
    words: tl.tuple = ()
    for i in tl.static_range(COUNT):
        words = words + (in_own_register(tl.load(words_ptr + i)),)
    return words


@triton.jit
def load_starts(
    offsets_ptr: tl.tensor,
    bases_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    col: tl.tensor,
    PER_TILE: tl.constexpr,
) -> tl.tensor:
    """Where the segment at `col` starts in each of `rows`, as int64."""
    numbers = (rows * tl.cdiv(cols, SEGMENT) + col // SEGMENT).to(tl.uint64)
    offsets = tl.load(offsets_ptr + numbers).to(tl.uint16).to(tl.int64)
    return tl.load(bases_ptr + numbers // PER_TILE) + offsets
