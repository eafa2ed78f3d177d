"""The operators on a CPU, as Numba kernels."""
