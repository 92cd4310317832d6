"""bf16 with a Huffman-coded exponent."""
