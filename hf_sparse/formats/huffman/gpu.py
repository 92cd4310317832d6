"""`huffman` in Triton. gpu_tiers.py decodes, and gpu_stream.py and gpu_rows.py lay out the work."""

import dataclasses

import torch

from hf_sparse.formats.base import encode_on_cpu
from hf_sparse.formats.huffman.gpu_rows import READER as ROWS
from hf_sparse.formats.huffman.gpu_stream import is_one_stream, stream_decoder
from hf_sparse.kernels.on_gpu.launch import Launch
from hf_sparse.kernels.plans import Plan, Sections


def _whole_decoder(plan: Plan) -> Launch | None:
    return stream_decoder(plan) if is_one_stream(plan) else None


READER = dataclasses.replace(ROWS, whole_decoder=_whole_decoder)


def encode(matrix: torch.Tensor, raw_widths: tuple[int, ...] = (8,)) -> Sections:
    return encode_on_cpu(__package__, matrix, raw_widths)
