"""The sparse formats of compressed-tensors 0.3 to 0.14. docs/foreign.md describes them."""
