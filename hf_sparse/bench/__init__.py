"""What `hf-sparse bench` measures."""
