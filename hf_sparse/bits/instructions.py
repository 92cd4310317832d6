"""Bit instructions for Triton kernels: one PTX instruction on NVIDIA, plain integers elsewhere.

Words are uint32.
"""

from typing import Any

import triton
import triton.language as tl

if triton.knobs.runtime.interpret:

    def targets_ptx() -> Any:
        """The interpreter has no inline assembly."""
        return False

else:

    @tl.core.builtin
    def targets_ptx(_semantic: Any = None) -> Any:
        """Asks the compiler rather than the driver, so that cross-compiling works."""
        return tl.constexpr(_semantic.builder.options.backend_name == "cuda")


@triton.jit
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


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, SELECTOR: tl.constexpr) -> tl.tensor:
    """Byte i of the result is the byte of `high:low` that nibble i of SELECTOR numbers."""
    if targets_ptx():
        return tl.inline_asm_elementwise(
            f"prmt.b32 $0, $1, $2, {SELECTOR};", "=r,r,r", [low, high], tl.uint32, True, 1
        )
    else:
        picked = low & 0
        for i in tl.static_range(4):
            source = high if (SELECTOR >> 4 * i) & 4 else low
            picked |= ((source >> 8 * ((SELECTOR >> 4 * i) & 3)) & 0xFF) << 8 * i
        return picked


@triton.jit
def look_up(table_ptr: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Entry `index` (int32) of a read-only table of 16-bit values."""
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


@triton.jit
def slide_words(
    words_ptr: tl.tensor, index: tl.tensor, high: tl.tensor, low: tl.tensor, when: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where `when` is nonzero, moves the pair `high, low = words[index : index + 2]` on by one."""
    if targets_ptx():
        return tl.inline_asm_elementwise(
            "{ .reg .pred p; .reg .b64 at; setp.ne.u32 p, $6, 0;"
            " @p add.s32 $0, $0, 1; @p mov.b32 $1, $2;"
            " mul.wide.s32 at, $0, 4; add.s64 at, at, $7; @p ld.global.nc.b32 $2, [at+4]; }",
            "=&r,=&r,=&r,0,1,2,r,l",
            [index, high, low, when, words_ptr.to(tl.int64)],
            (tl.int32, tl.uint32, tl.uint32),
            True,
            1,
        )
    else:
        moves = when != 0
        index += moves.to(tl.int32)
        following = tl.load(words_ptr + index + 1, mask=moves, other=0).to(tl.uint32)
        return index, tl.where(moves, low, high), tl.where(moves, following, low)


@triton.jit
def count_ones(word: tl.tensor) -> tl.tensor:
    """Population count. LLVM recognises this form and emits the target's instruction."""
    word = word - ((word >> 1) & 0x55555555)
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return (((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


@triton.jit
def stack(parts: tl.tuple, LEVELS: tl.constexpr) -> tl.tensor:
    """2**LEVELS tensors as one, with LEVELS new axes of size two that flatten to their order."""
    for level in tl.static_range(LEVELS):
        joined: tl.tuple = ()
        for i in tl.static_range(1 << LEVELS - level - 1):
            joined = joined + (tl.join(parts[i], parts[i + (1 << LEVELS - level - 1)]),)
        parts = joined
    return parts[0]
