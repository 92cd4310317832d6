"""Compares every model type of Transformers, built small, with its compressed self."""
