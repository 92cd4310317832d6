"""Makes dense weights sparse. This is the only lossy part of hf_sparse."""
