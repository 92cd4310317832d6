"""bf16 with an exponent in a Huffman code of radix 4."""
