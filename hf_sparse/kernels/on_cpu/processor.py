"""What the processor that numba compiles for can do."""

import os

from numba.core.registry import cpu_target

# For tests. The AVX-512 paths then run on any processor, in whatever instructions it has.
EMULATES_AVX512 = os.environ.get("HF_SPARSE_EMULATE_AVX512") == "1"


def _features() -> frozenset[str]:
    triple, _, listed = cpu_target.target_context.codegen().magic_tuple()
    features = {name[1:] for name in listed.split(",") if name.startswith("+")}
    # Every arm64 processor has NEON, and LLVM lists no features on macOS.
    return frozenset(features | {"neon"} if triple.startswith(("arm64", "aarch64")) else features)


FEATURES = _features()
EXPANDS = EMULATES_AVX512 or {"avx512bw", "avx512vbmi2"} <= FEATURES
MULTIPLIES_BF16 = EMULATES_AVX512 or "avx512bf16" in FEATURES
VECTOR_BYTES = 64 if EXPANDS else 32
