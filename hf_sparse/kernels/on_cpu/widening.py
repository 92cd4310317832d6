"""Widens decoded weights to their matrix's dtype in numba, in place.

The narrow weights lie at the end of the room for the wide ones. So a pass from the start never
writes over one that it has yet to read, and both stay in the cache.
"""

from typing import Any

import numpy as np

from hf_sparse.kernels.exponents import FLOAT8_BITS, FLOAT16_BITS
from hf_sparse.kernels.on_cpu.floats import narrow_to_float16, widen_bfloat16, widen_float16
from hf_sparse.kernels.on_cpu.intrinsics import prefetch, stack_array
from hf_sparse.kernels.on_cpu.threads import inner_kernel
from hf_sparse.kernels.on_cpu.vectors import (
    F32X8,
    U8X8,
    U16X8,
    U16X16,
    U32X8,
    interleave,
    load,
    resize,
    store,
    view,
)

u64 = np.uint64  # Unsigned indices spare numba its check for negative ones.

_E4M3_OVER_FLOAT16 = np.full(8, 2.0**8, np.float32)  # Their exponents' biases differ by 8.
_AHEAD = 1024  # How many weights ahead to ask for memory.


@inner_kernel
def stored_itemsize(raw_bits: int) -> int:
    """Returns the bytes that a decoder first writes for a weight. A float32 gets its top half."""
    return 1 if raw_bits == FLOAT8_BITS else 2


@inner_kernel
def _load_floats(stored: np.ndarray, at: int, raw_bits: int) -> Any:
    if raw_bits == FLOAT8_BITS:
        own = resize(load(stored, at, U8X8), U16X8)
        return widen_float16((own + (own & 0x80)) << 7) * load(_E4M3_OVER_FLOAT16, 0, F32X8)
    halves = load(stored, 2 * at, U16X8)
    return widen_float16(halves) if raw_bits == FLOAT16_BITS else widen_bfloat16(halves)


@inner_kernel
def _widen_eights(stored: np.ndarray, raw_bits: int, out: np.ndarray, to_float16: bool) -> None:
    for at in range(0, len(out) - 7, 8):
        floats = _load_floats(stored, at, raw_bits)
        if out.itemsize == 4:
            store(out, at, floats)
        elif to_float16:
            store(out, at, narrow_to_float16(floats))
        else:
            store(out, at, resize(view(floats, U32X8) >> 16, U16X8))


@inner_kernel
def widen(stored: np.ndarray, raw_bits: int, out: np.ndarray, to_float16: bool) -> None:
    """Converts the bytes `stored`, of e4m3, bf16 or float16 weights, all of which fit `out`."""
    _widen_eights(stored, raw_bits, out, to_float16)
    done = len(out) & -8
    if done < len(out):
        narrow, wide = stack_array(16, np.uint8), stack_array(8, out.dtype)
        rest = stored[done * stored_itemsize(raw_bits) :]
        for i in range(16):
            narrow[i] = rest[i] if i < len(rest) else 0
        _widen_eights(narrow, raw_bits, wide, to_float16)
        for i in range(len(out) - done):
            out[done + i] = wide[i]


@inner_kernel
def add_low_halves(high: np.ndarray, low: np.ndarray, out: np.ndarray) -> None:
    """Makes float32 weights from their two halves, which are uint16."""
    for at in range(0, len(out) - 15, 16):
        prefetch(low, at + _AHEAD)
        store(out, at, interleave(load(low, at, U16X16), load(high, at, U16X16)))
    for at in range(len(out) & -16, len(out)):
        out[u64(at)] = high[u64(at)] << 16 | low[u64(at)]
