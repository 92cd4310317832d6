"""The sizes that `bitmask`'s layout, checks and kernels share. layout.py draws the bytes."""

from hf_sparse.kernels.segments import segments_per_tile

PADDING = 8  # This many zeros follow the values, so that a decoder may read ahead.
PER_TILE = segments_per_tile(1)
