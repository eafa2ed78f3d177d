"""The operators on a GPU: torch's own, FlashAttention, and CUDA graphs."""
