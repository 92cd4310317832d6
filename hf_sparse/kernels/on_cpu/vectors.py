"""256-bit vectors for numba kernels, as LLVM's own, so they compile for any processor.

Only `shuffle_bytes` and float16 name a processor's instructions, and each has a portable form.
Vectors take `&`, `|`, `^`, `<<` and `>>`, with a vector or an integer for every lane.
"""

import operator
import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from hf_sparse.kernels.on_cpu.intrinsics import element_address

_I32, _F32X8 = ir.IntType(32), ir.VectorType(ir.FloatType(), 8)


class Vector(types.Type):
    def __init__(self, bits: int, lanes: int, is_float: bool = False) -> None:
        self.bits, self.lanes, self.is_float = bits, lanes, is_float
        super().__init__(f"Vector({bits}, {lanes}, {is_float})")

    @property
    def nbytes(self) -> int:
        return self.bits * self.lanes // 8

    def llvm(self) -> Any:
        return ir.VectorType(ir.FloatType() if self.is_float else ir.IntType(self.bits), self.lanes)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm())


U8X16, U8X32, U16X16, F32X8 = Vector(8, 16), Vector(8, 32), Vector(16, 16), Vector(32, 8, True)


def _has_feature(context: Any, feature: str) -> bool:
    return f"+{feature}" in context.codegen().magic_tuple()[2].split(",")


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _pick(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(lanes))(lanes))


def _picking(lanes: list[int]) -> Any:
    return lambda context, builder, signature, args: _pick(builder, args[0], args[1], lanes)


def _define_operator(python_operator: Any, instruction: str) -> None:
    @type_callable(python_operator)
    def result_type(context: Any) -> Any:
        return lambda left, right: left if isinstance(left, Vector) else None

    @lower_builtin(python_operator, Vector, types.Any)
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = args
        if not isinstance(signature.args[1], Vector):
            lane = builder.trunc(right, left.type.element)
            first = builder.insert_element(left.type(None), lane, _I32(0))
            right = _pick(builder, first, first, [0] * left.type.count)
        return getattr(builder, instruction)(left, right)


_define_operator(operator.and_, "and_")
_define_operator(operator.or_, "or_")
_define_operator(operator.xor, "xor")
_define_operator(operator.lshift, "shl")
_define_operator(operator.rshift, "lshr")


@intrinsic
def load(typing_context: Any, array: Any, index: Any, kind: Any) -> Any:
    """A vector from that element of the flattened array on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = kind.instance_type.llvm()
        address = builder.bitcast(
            element_address(context, builder, signature, args, 8, kind.instance_type.nbytes),
            vector.as_pointer(),
        )
        return builder.load(address, align=1, typ=vector)

    return kind.instance_type(array, types.int64, kind), generate


@intrinsic
def store(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = element_address(context, builder, signature, args, 8, vector.nbytes)
        builder.store(args[2], builder.bitcast(address, args[2].type.as_pointer()), align=1)

    return types.void(array, types.int64, vector), generate


@intrinsic
def zeros(typing_context: Any, kind: Any) -> Any:
    return kind.instance_type(kind), lambda *_: kind.instance_type.llvm()(None)


@intrinsic
def view(typing_context: Any, vector: Any, kind: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], kind.instance_type.llvm())

    return kind.instance_type(vector, kind), generate


@intrinsic
def extend(typing_context: Any, vector: Any) -> Any:
    """Sixteen bytes as sixteen 16-bit lanes."""
    return U16X16(U8X16), lambda context, builder, _, args: builder.zext(args[0], U16X16.llvm())


@intrinsic
def concatenate(typing_context: Any, low: Any, high: Any) -> Any:
    return U8X32(U8X16, U8X16), _picking([*range(32)])


@intrinsic
def interleave(typing_context: Any, even: Any, odd: Any) -> Any:
    """64 bytes, to be stored."""
    return Vector(8, 64)(U8X32, U8X32), _picking([i // 2 + i % 2 * 32 for i in range(64)])


@intrinsic
def shuffle_bytes(typing_context: Any, source: Any, control: Any) -> Any:
    """Within each half, the byte of `source` that `control` numbers, or zero for 128 and above."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source, control = args
        if _has_feature(context, "avx2"):
            return _call(builder, "llvm.x86.avx2.pshuf.b", source.type, source, control)
        lanes = builder.and_(control, control.type(15))
        lanes = builder.or_(lanes, control.type([0] * 16 + [16] * 16))
        zero = picked = source.type(None)
        for i in map(_I32, range(32)):
            byte = builder.extract_element(source, builder.extract_element(lanes, i))
            picked = builder.insert_element(picked, byte, i)
        return builder.select(builder.icmp_signed("<", control, zero), zero, picked)

    return U8X32(U8X32, U8X32), generate


@intrinsic
def widen_bfloat16(typing_context: Any, vector: Any) -> Any:
    """The even lanes and the odd lanes as float32, which takes no shuffle."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = builder.bitcast(args[0], ir.VectorType(_I32, 8))
        halves = builder.shl(pairs, pairs.type(16)), builder.and_(pairs, pairs.type(-65536))
        floats = [builder.bitcast(half, _F32X8) for half in halves]
        return context.make_tuple(builder, signature.return_type, floats)

    return types.UniTuple(F32X8, 2)(U16X16), generate


@intrinsic
def widen_float16(typing_context: Any, vector: Any) -> Any:
    """The first eight lanes and the last eight as float32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        halves = [_pick(builder, args[0], args[0], [*range(at, at + 8)]) for at in (0, 8)]
        if _has_feature(context, "f16c") or platform.machine().lower() in ("arm64", "aarch64"):
            half_type = ir.VectorType(ir.HalfType(), 8)
            floats = [builder.fpext(builder.bitcast(half, half_type), _F32X8) for half in halves]
        else:  # LLVM would call a library function that numba does not link.
            floats = [_float16_by_bits(builder, half) for half in halves]
        return context.make_tuple(builder, signature.return_type, floats)

    return types.UniTuple(F32X8, 2)(U16X16), generate


def _float16_by_bits(builder: Any, halves: Any) -> Any:
    words = ir.VectorType(_I32, 8)
    bits = builder.sext(halves, words)
    size = builder.and_(bits, words(0x7FFF))
    is_finite = builder.icmp_signed("<", size, words(0x7C00))
    rebias = builder.select(is_finite, words(112 << 23), words(224 << 23))
    normal = builder.add(builder.shl(size, words(13)), rebias)
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(size, _F32X8), _F32X8(2.0**-24)), words)
    unsigned = builder.select(builder.icmp_signed("<", size, words(0x400)), subnormal, normal)
    return builder.bitcast(builder.or_(unsigned, builder.and_(bits, words(-(1 << 31)))), _F32X8)


@intrinsic
def multiply_add(typing_context: Any, left: Any, right: Any, total: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "llvm.fmuladd.v8f32", _F32X8, *args)

    return F32X8(F32X8, F32X8, F32X8), generate


@intrinsic
def sum_lanes(typing_context: Any, first: Any, second: Any) -> Any:
    """The sum of all sixteen, pairwise."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = builder.fadd(*args)
        for half in (4, 2, 1):
            parts = (_pick(builder, total, total, [*range(at, at + half)]) for at in (0, half))
            total = builder.fadd(*parts)
        return builder.extract_element(total, _I32(0))

    return types.float32(F32X8, F32X8), generate
