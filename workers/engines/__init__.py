"""Engines run models and know nothing of queues. `protocol` says what one must do."""

import os

# By default OpenMP's threads spin for milliseconds between operators, on cores that the gateway and Redis
# may need. It reads this once, when torch is imported.
os.environ.setdefault("GOMP_SPINCOUNT", "5000")
