"""Hands a kernel its sections as payloads and byte offsets, so that a launch makes no views.

Triton specialises on whether an integer is a multiple of 16, which every offset is. So the compiler
knows each section's alignment, and layers whose payloads differ in length share a kernel. A kernel
takes two payloads, and a format that has only one passes it twice.
"""

import math
from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl

from hf_sparse.kernels.plans import STAMP_BYTES, Plan

# For each section that a kernel reads, the type of its items. None is the section's own integers.
Types = Mapping[str, Any]

# Names the stamp as if it were a section. A prefetch that stops there stays inside `data`.
STAMP = "stamp"


def locate(plan: Plan, types: Types) -> tuple[tuple[int, ...], tuple[tuple[int, Any], ...]]:
    """The `offsets` and the KINDS that `pointers_to` takes."""
    offsets, kinds = [], []
    for name, dtype in types.items():
        if name == STAMP:
            payload, offset = 0, 8 * math.prod(plan.shapes[0]) - STAMP_BYTES
        else:
            payload, offset, spec = plan.sections[name]
            dtype = dtype or tl.dtype(f"int{8 * spec.dtype.itemsize}")
        offsets.append(offset)
        kinds.append((payload, dtype))
    return tuple(offsets), tuple(kinds)


@triton.jit
def pointers_to(payloads: tl.tuple, offsets: tl.tuple, KINDS: tl.constexpr) -> tl.tuple:
    pointers: tl.tuple = ()
    for i in tl.static_range(len(offsets)):
        start = payloads[KINDS[i][0]].to(tl.pointer_type(tl.int8)) + offsets[i]
        pointers = pointers + (start.to(tl.pointer_type(KINDS[i][1])),)
    return pointers
