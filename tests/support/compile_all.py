"""Compiles every Triton kernel for the targets named, and prints what each spills."""

import dataclasses
import json
import sys

import torch

import hf_sparse
from benchmarks.compiling import TARGETS, compiling_for, spills
from hf_sparse.formats import FORMATS, first_use, ops
from tests.support.tensors import allowed, any_bits, fitted, normal

WHOLE = 128, 4096


def select(packed):
    """Rows of an embedding, and whole experts."""
    index = torch.tensor([0])
    packed.select(index)
    dataclasses.replace(packed, shape=as_experts(packed)).select(index)


def as_experts(packed):
    return torch.Size([2, packed.shape[0] // 2, packed.shape[1]])


def multiply(packed, batches):
    rows, cols = packed.shape
    for batch in batches:
        x, bias = (
            torch.empty(batch, cols, dtype=packed.dtype),
            torch.empty(rows, dtype=packed.dtype),
        )
        hf_sparse.linear(x, packed, bias if batch > 1 else None, matmul="fused")
    if len(batches) > 1:
        args = x[:1], torch.tensor([0]), as_experts(packed)
        ops.multiply_chosen(packed.ordered_payloads(), packed.format, *args)


def exercise(packed, batches):
    packed.decompress()
    if len(batches) > 1:
        select(packed)
    multiply(packed, batches)


def widely_spread(shape):
    """So many exponents that `huffman` writes out the symbols of its last tier."""
    return normal(shape) * 2.0 ** torch.randint(-40, 0, shape).bfloat16()


def variants():
    """Weights in whole, ragged and unaligned tiles, each with batch sizes for products."""
    for name, format in FORMATS.items():
        if "+" in name:
            continue
        for make in (normal, widely_spread) if name == "huffman" else (normal,):
            yield hf_sparse.compress(fitted(name, make(WHOLE)), name), (1, 8, 32)
            yield hf_sparse.compress(fitted(name, make((272, 272))), name), (1,)
            ragged = (259, 259) if allowed(name, (259,)) else (260, 260)
            yield hf_sparse.compress(fitted(name, make(ragged)), name), (32,)
        if format.narrows:
            continue
        for dtype in {torch.float16, torch.float32, torch.int8}.intersection(format.dtypes):
            weight = fitted(name, any_bits(WHOLE, dtype))
            yield hf_sparse.compress(weight, name), (1,) * (dtype in format.fused_dtypes)


def other_dtypes():
    """`huffman` for each dtype with each that it may store, but bf16 as bf16."""
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn):
        for stored in first_use.stored_dtypes(FORMATS["huffman"], dtype):
            if not dtype == stored == torch.bfloat16:
                weight = torch.randn(WHOLE).to(stored).to(dtype).to(stored).to(dtype)
                yield hf_sparse.compress(weight, "huffman"), dtype == stored


def seven_bit_variants():
    """Stacked weights with seven raw bits, one for each width of the last tier."""
    for spread in (0, 40):
        weight = normal(WHOLE).abs().clamp(min=0.02)
        weight[::16] *= 2.0 ** torch.randint(-spread, 1, weight[::16].shape).bfloat16()
        packed = hf_sparse.compress(fitted("2:4", weight), "2:4+huffman")
        widths = packed.payloads["data"].shape[1], packed.payloads["raw"].shape[1]
        assert widths == (8 if spread else 4, 256 * 7 // 32)
        yield packed


def constants_of(kernel):
    """By name. The package that holds a reader's functions stands for them."""
    names = kernel.src.fn.arg_names
    constants = {names[path[0]]: value for path, value in kernel.src.constants.items()}
    if "READ" in constants:
        constants["package"] = constants["READ"].__module__.split(".")[-2]
    for name in ("KINDS", "OPEN", "FETCH", "READ", "COLUMN_OF"):
        constants.pop(name, None)
    return constants


def main():
    torch.manual_seed(0)
    weights, stacked, results = list(variants()), list(seven_bit_variants()), []
    ragged_stacked = hf_sparse.compress(fitted("2:4", normal((66, 1312))), "2:4+huffman")
    others, two_four = list(other_dtypes()), fitted("2:4", normal(WHOLE, torch.float16))
    stacked_fp16 = hf_sparse.compress(two_four, "2:4+huffman")
    stacked_fp8 = hf_sparse.compress(two_four.to(torch.float8_e4m3fn), "2:4+huffman")
    flags = torch.ones(100, dtype=torch.bool)
    for target in sys.argv[1:] or TARGETS:
        with compiling_for(target) as compiled:
            for packed, batches in weights:
                exercise(packed, batches)
            for packed in stacked:
                packed.decompress()
                select(packed)
            multiply(stacked[0], (1, 32))
            multiply(stacked[1], (8,))
            multiply(ragged_stacked, (1,))
            for packed, is_own in others:
                packed.decompress()
                if is_own:
                    dataclasses.replace(packed, shape=as_experts(packed)).select(torch.tensor([0]))
                if packed.dtype.itemsize == 2:
                    multiply(packed, (1,))
            multiply(stacked_fp16, (1,))
            stacked_fp8.decompress()
            for bitorder in ("big", "little"):
                hf_sparse.unpackbits(hf_sparse.packbits(flags, bitorder), bitorder)
                hf_sparse.segment_packbits(flags, torch.tensor([0, 9, 100]), bitorder)
        for kernel in compiled:
            limit = getattr(kernel.metadata, "maxnreg", None)
            results.append((target, kernel.name, spills(kernel), limit, constants_of(kernel)))
    print(json.dumps(results, default=str))


if __name__ == "__main__":
    main()
