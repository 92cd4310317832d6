# For `hf-sparse compress`. Identical outputs, in the smallest format for each layer.
format: auto
embeddings: true
