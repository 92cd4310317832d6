"""What numba kernels need and numba lacks.

Loads and stores are little-endian, at any element of a contiguous array. Only NUMBA_BOUNDSCHECK
checks their bounds: a caller leaves room after the last element that it addresses.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def element_address(
    context: Any, builder: Any, signature: Any, args: Any, bits: int, nbytes: int
) -> Any:
    """Where `nbytes` are about to be read or written."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    if context.enable_boundscheck and nbytes:
        itemsize = context.get_abi_sizeof(context.get_data_type(signature.args[0].dtype))
        for index in (args[1], builder.add(args[1], args[1].type((nbytes - 1) // itemsize))):
            cgutils.do_boundscheck(context, builder, index, array.nitems)
    return builder.bitcast(builder.gep(array.data, [args[1]]), ir.IntType(bits).as_pointer())


@intrinsic
def load_byte(typing_context: Any, array: Any, index: Any, byte: Any) -> Any:
    """One byte of an element, as uint64."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.gep(element_address(context, builder, signature, args, 8, 1), [args[2]])
        return builder.zext(builder.load(address, typ=ir.IntType(8)), ir.IntType(64))

    return types.uint64(array, types.uint64, types.uint64), generate


@intrinsic
def load_u16(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = element_address(context, builder, signature, args, 16, 2)
        return builder.load(address, align=1, typ=ir.IntType(16))

    return types.uint16(array, types.int64), generate


@intrinsic
def store_u64(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], element_address(context, builder, signature, args, 64, 8), align=1)

    return types.void(array, types.uint64, types.uint64), generate


@intrinsic
def trailing_zeros(typing_context: Any, value: Any) -> Any:
    """`value` must not be zero."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.uint64(types.uint64), generate


@intrinsic(prefer_literal=True)
def stack_array(typing_context: Any, count: Any, dtype: Any) -> Any:
    """An uninitialised array of a constant length, which lasts until the kernel returns."""
    array_type = types.Array(dtype.instance_type, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        item = context.get_data_type(array_type.dtype)
        data = cgutils.alloca_once(builder, item, size=count.literal_value)
        data.align = 64
        length = context.get_constant(types.intp, count.literal_value)
        itemsize = context.get_constant(types.intp, context.get_abi_sizeof(item))
        array = context.make_array(array_type)(context, builder)
        context.populate_array(
            array, data=data, shape=[length], strides=[itemsize], itemsize=itemsize, meminfo=None
        )
        return array._getvalue()

    return array_type(count, dtype), generate


@intrinsic
def count_ones(typing_context: Any, value: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(args[0])


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Asks for that element's cache line. Any index is safe, since nothing is read."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, word = element_address(context, builder, signature, args, 8, 0), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, word(0), word(3), word(1)])  # Read, keep, data.

    return types.void(array, types.int64), generate


@intrinsic
def opaque(typing_context: Any, value: Any) -> Any:
    """`value`, hidden from LLVM. As a loop's step it stops unrolling, which can spill registers."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.asm(ir.FunctionType(args[0].type, [args[0].type]), "", "=r,0", args, False)

    return types.int64(types.int64), generate
