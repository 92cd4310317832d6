"""What `hf-sparse bench` measures, and what `hf-sparse self-test` checks."""
