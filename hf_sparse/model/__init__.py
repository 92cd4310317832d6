"""Compressing, pruning, saving and describing any `nn.Module`."""
