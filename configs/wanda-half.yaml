# LOSSY. For `hf-sparse prune`, with --calibration FILE. Half of each layer becomes zero.
method: wanda
sparsity: 50%
samples: 32
