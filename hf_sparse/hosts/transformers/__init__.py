"""The hooks for Transformers."""
