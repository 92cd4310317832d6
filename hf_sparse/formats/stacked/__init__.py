"""A sparse format whose values are coded as `huffman` codes weights."""
