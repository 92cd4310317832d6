"""`huffman` in Triton. gpu_tiers.py decodes, and gpu_stream.py and gpu_rows.py lay out the work."""

from collections.abc import Sequence

import torch

from hf_sparse.formats.base import encode_on_cpu
from hf_sparse.formats.huffman.gpu_rows import READER
from hf_sparse.formats.huffman.gpu_stream import decode_stream
from hf_sparse.kernels.exponents import GROUP
from hf_sparse.kernels.plans import Plan, Sections
from hf_sparse.kernels.runs import Runs

multiply = READER.multiply


def encode(matrix: torch.Tensor, raw_widths: tuple[int, ...] = (8,)) -> Sections:
    return encode_on_cpu(__package__, matrix, raw_widths)


def decode(
    plan: Plan, payloads: Sequence[torch.Tensor], out: torch.Tensor, runs: Runs | None = None
) -> None:
    if runs is None and out.shape[1] % GROUP == 0:
        decode_stream(plan, payloads, out)
    else:
        READER.decode(plan, payloads, out, runs)
