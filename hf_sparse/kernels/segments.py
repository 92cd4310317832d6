"""The index that lets a variable-length format start decoding at any segment of any row.

A row is cut into segments of 256 weights; its last may be shorter. Segments are numbered in
row-major order, and a fixed number of consecutive ones make a tile:

    start of segment s = bases[s // segments_per_tile] + offsets[s]
                         int64                           unsigned 16 bits, stored as int16
"""

import torch

from hf_sparse.bits.views import ceil_div

SEGMENT = 256


def segments_per_row(cols: int) -> int:
    return ceil_div(cols, SEGMENT)


def segments_per_tile(units_per_weight: int) -> int:
    """The largest power of two whose offsets fit 16 bits, at that many units a weight or fewer."""
    return 1 << (0x10000 // (SEGMENT * units_per_weight)).bit_length() - 1


def index_shapes(rows: int, cols: int, per_tile: int) -> tuple[tuple[int, int], tuple[int]]:
    """The shapes of `offsets` and `bases`."""
    per_row = segments_per_row(cols)
    return (rows, per_row), (ceil_div(rows * per_row, per_tile),)


def build_index(starts: torch.Tensor, per_tile: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Offsets and bases for segments that start there."""
    bases = starts.flatten()[::per_tile].clone(memory_format=torch.contiguous_format)
    offsets = starts.flatten() - bases.repeat_interleave(per_tile)[: starts.numel()]
    return offsets.to(torch.int16).view(starts.shape), bases


def starts_of(sizes: torch.Tensor) -> torch.Tensor:
    """Where things of these sizes start when laid end to end, in row-major order."""
    return sizes.flatten().cumsum(0).view(sizes.shape) - sizes


def segment_starts(offsets: torch.Tensor, bases: torch.Tensor, per_tile: int) -> torch.Tensor:
    """Where each segment starts, as int64 in the shape of `offsets`."""
    tiles = torch.arange(offsets.numel(), device=offsets.device) // per_tile
    return bases[tiles].view(offsets.shape) + (offsets.long() & 0xFFFF)


def count_ones_by_segment(mask: torch.Tensor) -> torch.Tensor:
    """For rows of one bit a weight, packed into uint8."""
    counts = mask - (mask >> 1 & 0x55)
    counts = (counts & 0x33) + (counts >> 2 & 0x33)
    counts = counts + (counts >> 4) & 0x0F
    padded = torch.nn.functional.pad(counts, (0, -mask.shape[1] % (SEGMENT // 8)))
    return padded.view(len(mask), -1, SEGMENT // 8).sum(-1)
