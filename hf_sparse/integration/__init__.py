"""The Transformers plugin."""
