"""`python -m benchmarks.gpu`: the GPU's tests, `doctor` and the benchmarks, in one report."""
