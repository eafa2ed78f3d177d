"""What the engines of one process must not do at the same time. Whoever needs both takes `LOADING` first."""

import threading

# transformers patches torch and its own classes while it loads a model, and then puts back what it found.
LOADING = threading.RLock()

# Held for each live model call, and for a load's short steps that no call may overlap: capturing a CUDA
# graph, measuring a GPU's peak memory, and giving that memory back.
DEVICE = threading.RLock()
