"""The constants of version 1 of `huffman`."""

from hf_sparse.bits.views import ceil_div

LIMITS = (7, 8)  # The number of bits that its longest code may have.
PER_TILE = 32  # The number of segments that share a base.
SPARE_WORDS = 10  # The zeros that follow the codes.


def code_words(bits: int) -> int:
    return ceil_div(bits, 64) + SPARE_WORDS
