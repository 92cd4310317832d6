"""Other projects' checkpoints, read as and written from dense tensors, one at a time."""
