"""Compiles every Triton kernel for each target. Prints the target, kernel and spilled bytes."""

import json

import torch

import hf_sparse
from benchmarks.compiling import TARGETS, compiling_for, resources
from hf_sparse.formats import FORMATS
from tests.tensors import allowed, any_bits, fitted, normal


def compressed_variants():
    for name, format in FORMATS.items():
        # Aligned and odd widths, and blocks that run down and across.
        for shape in ((64, 256), (64, 260), (64, 259), (1, 4096), (1, 4100)):
            if allowed(name, shape):
                yield hf_sparse.compress(fitted(name, normal(shape)), name)
        for dtype in {torch.float32, torch.int8}.intersection(format.dtypes):
            yield hf_sparse.compress(fitted(name, any_bits((64, 256), dtype)), name)
    long_codes = normal((256, 512))
    long_codes[0] = any_bits((512,), torch.bfloat16)
    yield hf_sparse.compress(long_codes, "huffman")


def main():
    variants, results = list(compressed_variants()), []
    flags = torch.ones(100, dtype=torch.bool)
    for target in TARGETS:
        with compiling_for(target) as compiled:
            for packed in variants:
                packed.decompress()
            for bitorder in ("big", "little"):
                hf_sparse.unpackbits(hf_sparse.packbits(flags, bitorder), bitorder)
                hf_sparse.segment_packbits(flags, torch.tensor([0, 9, 100]), bitorder)
        for kernel in compiled:
            spilled = resources(kernel)[1] if "cubin" in kernel.asm else None
            results.append((target, kernel.name, spilled))
    print(json.dumps(results))


if __name__ == "__main__":
    main()
