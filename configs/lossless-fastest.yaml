# For `hf-sparse compress`. Every bit of bf16 weights, in the format that decodes fastest.
# To be faster than dense, load the result with hf_sparse.load(folder, matmul="fused").
format: fixed12
