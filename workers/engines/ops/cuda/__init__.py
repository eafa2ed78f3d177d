"""The operators on a GPU: Triton kernels around cuBLAS's products, and CUDA graphs."""
