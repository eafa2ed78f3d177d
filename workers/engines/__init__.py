"""Engines run models and know nothing of queues. `protocol` says what one must do."""

import os

# By default OpenMP's threads spin for milliseconds between operators, on cores that the gateway and Redis
# may need; at much less than this, they sleep inside every decode step. It is read when torch is imported.
os.environ.setdefault("GOMP_SPINCOUNT", "30000")
# On a GPU, torch would compile Triton kernels of its own while requests wait. On a host with no C compiler,
# that would also break the paths that we fall back to.
os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
