"""What the formats' kernels share: `on_cpu` for numba, `on_gpu` for Triton, the rest for both."""
