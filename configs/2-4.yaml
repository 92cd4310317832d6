# LOSSY. For `hf-sparse prune`, with --calibration FILE. Two of every four weights become zero.
# The result is as small as it can be. With `format: 2:4` it is larger, and faster.
method: refine
sparsity: 2:4
samples: 32
