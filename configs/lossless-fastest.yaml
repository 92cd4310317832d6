# For `hf-sparse compress`. Every bit of bf16 weights, in the format that decodes fastest.
# On a GPU, load the result with hf_sparse.load(folder, matmul="fused") to decode in the product.
format: fixed12
