"""The sizes that `huffman`'s layout, checks and kernels share. layout.py draws the bytes."""

BLOCK = 2048  # The index has an entry for each block of this many digits of the first tier.
PER_TILE = 0x10000 // BLOCK  # This many blocks share a base, so that their offsets fit 16 bits.
SPARE_WORDS = 8  # A decoder may read a vector past the end of a tier.
