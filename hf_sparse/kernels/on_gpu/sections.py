"""Hands a kernel its sections as payloads and byte offsets, so that a launch makes no views.

Triton specialises on whether an integer is a multiple of 16, which every offset is. So the compiler
knows each section's alignment, and layers whose payloads differ in length share a kernel.
"""

from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl

from hf_sparse.kernels.plans import Plan

# For each section that a kernel reads, the type of its items. None is the section's own integers.
Types = Mapping[str, Any]


def locate(plan: Plan, types: Types) -> tuple[tuple[int, ...], tuple[tuple[int, Any], ...]]:
    """The `offsets` and the KINDS that `pointers_to` takes."""
    offsets, kinds = [], []
    for name, dtype in types.items():
        payload, offset, spec = plan.sections[name]
        offsets.append(offset)
        kinds.append((payload, dtype or tl.dtype(f"int{8 * spec.dtype.itemsize}")))
    return tuple(offsets), tuple(kinds)


@triton.jit
def pointers_to(payloads: tl.tuple, offsets: tl.tuple, KINDS: tl.constexpr) -> tl.tuple:
    pointers: tl.tuple = ()
    for i in tl.static_range(len(offsets)):
        start = payloads[KINDS[i][0]].to(tl.pointer_type(tl.int8)) + offsets[i]
        pointers = pointers + (start.to(tl.pointer_type(KINDS[i][1])),)
    return pointers
