"""Bit instructions for Triton kernels: inline PTX on NVIDIA, plain integers elsewhere.

Words are uint32.
"""

from typing import Any

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

if INTERPRETED:

    def targets_ptx() -> Any:
        return False

    def device_function(function: Any) -> Any:
        """The interpreter spends a millisecond on entering each jitted function."""
        return function

else:

    @tl.core.builtin
    def targets_ptx(_semantic: Any = None) -> Any:
        """Asks the compiler rather than the driver, so that cross-compiling works."""
        return tl.constexpr(_semantic.builder.options.backend_name == "cuda")

    device_function = triton.jit


@device_function
def funnel_left(high: tl.tensor, low: tl.tensor, amount: tl.tensor) -> tl.tensor:
    """The upper word of `high:low << (amount % 32)`."""
    if targets_ptx():
        return tl.inline_asm_elementwise(
            "shf.l.wrap.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, amount], tl.uint32, True, 1
        )
    else:
        amount = amount & 31
        # Two shifts, because one by 32 is undefined.
        return (high << amount) | ((low >> 1) >> (31 - amount))


@device_function
def funnel_left_up_to_32(high: tl.tensor, low: tl.tensor, amount: tl.tensor) -> tl.tensor:
    """The upper word of `high:low << amount`."""
    if targets_ptx():
        return tl.inline_asm_elementwise(
            "shf.l.clamp.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, amount], tl.uint32, True, 1
        )
    else:
        return tl.where(amount == 32, low, funnel_left(high, low, amount))


@device_function
def pick_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Byte i of the result is the byte of `high:low` that nibble i of `selector` numbers.

    `selector` may be a constant. Its four low nibbles must be under 8, and the rest are ignored.
    """
    if targets_ptx():
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.uint32, True, 1
        )
    else:
        both = high.to(tl.uint64) << 32 | low.to(tl.uint64)
        return (
            (both >> (selector << 3 & 56)) & 0xFF
            | (both >> (selector >> 1 & 56) & 0xFF) << 8
            | (both >> (selector >> 5 & 56) & 0xFF) << 16
            | both >> (selector >> 9 & 56) << 24
        ).to(tl.uint32)


@device_function
def look_up(table_ptr: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Entry `index` of a read-only table of 16-bit values."""
    if targets_ptx():
        # Spelt this way ptxas forms the address in one instruction; from tl.load it takes two.
        return tl.inline_asm_elementwise(
            "{ .reg .b64 at; mul.wide.s32 at, $2, 2; add.s64 at, at, $1;"
            " ld.global.nc.u16 $0, [at]; }",
            "=r,l,r",
            [table_ptr.to(tl.int64), index],
            tl.uint32,
            True,
            1,
        )
    else:
        return tl.load(table_ptr + index).to(tl.uint16).to(tl.uint32)


@device_function
def count_ones(word: tl.tensor) -> tl.tensor:
    """Population count. LLVM recognises this form and emits the target's instruction."""
    word = word - ((word >> 1) & 0x55555555)
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return (((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


@triton.jit
def side_by_side(parts: tl.tuple, LEVELS: tl.constexpr) -> tl.tensor:
    """2**LEVELS tensors of [rows, n] as one, in which their columns take turns."""
    rows: tl.constexpr = parts[0].shape[0]
    for level in tl.static_range(LEVELS):
        joined: tl.tuple = ()
        for i in tl.static_range(1 << LEVELS - level - 1):
            joined = joined + (tl.join(parts[i], parts[i + (1 << LEVELS - level - 1)]),)
        parts = joined
    return tl.reshape(parts[0], (rows, parts[0].numel // rows))


@device_function
def alternate_columns(matrix: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even columns and the odd ones."""
    return tl.split(tl.reshape(matrix, (matrix.shape[0], matrix.shape[1] // 2, 2)))


@device_function
def halves(words: tl.tensor) -> tl.tensor:
    """[rows, n] words as [rows, 2 * n] int16."""
    return side_by_side((words.to(tl.int16), (words >> 16).to(tl.int16)), 1)
