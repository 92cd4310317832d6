"""Nonzero values, and one bit a weight that says where they go."""
