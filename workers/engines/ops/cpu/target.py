"""The CPU that the kernels are compiled for: this one, or what NUMBA_CPU_NAME and NUMBA_CPU_FEATURES say."""

from llvmlite import binding
from numba import config

TRIPLE: str = binding.get_process_triple()
NAME: str = config.CPU_NAME or binding.get_host_cpu_name()
FEATURES: str = (
    binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
)


def _has(*features: str) -> bool:
    return all(f"+{feature}" in FEATURES.split(",") for feature in features)


AVX2 = _has("avx2", "fma")
AVX512 = AVX2 and _has("avx512f", "avx512bw", "avx512dq", "avx512vl")
VNNI = _has("avx512vnni") if AVX512 else AVX2 and _has("avxvnni")
# Only AMD has SSE4a. On Intel's cores the bfloat16 dot product is slower than widening and multiplying.
BFLOAT16 = AVX512 and _has("avx512bf16", "sse4a")
FLOAT16 = _has("f16c") or TRIPLE.startswith(("aarch64", "arm64"))
FORM = ("AVX-512" if AVX512 else "AVX2" if AVX2 else "portable") + (" VNNI" if VNNI else "")

LANES = 32 if AVX512 else 16  # floats in a vector, which on x86 is two registers
TALL = 8 if AVX512 else 6  # vectors of sums that fit in the registers, beside those being multiplied
