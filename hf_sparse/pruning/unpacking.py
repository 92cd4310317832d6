"""Makes a few compressed weights dense while they are pruned, so that the model never is."""

import contextlib
from collections.abc import Iterator

from torch import nn

from hf_sparse.formats import AUTO, try_compress
from hf_sparse.nn.functional import FUSED
from hf_sparse.nn.slots import Slot, compressed_slots
from hf_sparse.torch_internals import version_of


@contextlib.contextmanager
def unpacked(module: nn.Module) -> Iterator[None]:
    """Inside `with`, the module is dense. A weight that is not written gets its payloads back."""
    with contextlib.ExitStack() as slots:
        for slot in compressed_slots(module).values():
            slots.enter_context(_unpacked(slot))
        yield


@contextlib.contextmanager
def _unpacked(slot: Slot) -> Iterator[None]:
    stored, matmul = slot.stored, slot.module.matmul
    weight = slot.restore()
    version = version_of(weight)
    try:
        yield
    finally:
        if version_of(weight) == version:
            slot.compress(stored, weight.dtype, matmul)
        else:
            matrix = slot.arrangement.to_held(weight.detach())
            # The old format was chosen for a weight without these zeros.
            if smallest := try_compress(matrix, AUTO, matmul == FUSED and slot.is_linear):
                slot.compress(smallest, weight.dtype, matmul)
