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


def segment_sums(matrix: torch.Tensor) -> torch.Tensor:
    """The sum of each segment, [rows, segments in a row], as int64."""
    rows, cols = matrix.shape
    padded = torch.nn.functional.pad(matrix, (0, -cols % SEGMENT))
    return padded.view(rows, segments_per_row(cols), SEGMENT).sum(-1)


def build_index(
    sizes: torch.Tensor, per_tile: int, alignment: int = 1
) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Offsets, bases and the total for segments of these sizes, with each tile aligned."""
    count = sizes.numel()
    tiles = torch.nn.functional.pad(sizes.flatten(), (0, -count % per_tile)).view(-1, per_tile)
    offsets = (tiles.cumsum(1) - tiles).flatten()[:count].to(torch.int16).view(sizes.shape)
    tile_sizes = (tiles.sum(1) + alignment - 1) // alignment * alignment
    return offsets, tile_sizes.cumsum(0) - tile_sizes, int(tile_sizes.sum())


def segment_starts(offsets: torch.Tensor, bases: torch.Tensor, per_tile: int) -> torch.Tensor:
    """Where each segment starts, as int64 in the shape of `offsets`."""
    tiles = torch.arange(offsets.numel(), device=offsets.device) // per_tile
    return bases[tiles].view(offsets.shape) + (offsets.long() & 0xFFFF)
