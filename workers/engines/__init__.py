"""Engines run models and know nothing of queues. `protocol` says what one must do."""

import os

# By default OpenMP's threads spin for milliseconds between operators, on cores that the gateway and Redis
# may need; at much less than this, they sleep inside every decode step. It is read when torch is imported.
os.environ.setdefault("GOMP_SPINCOUNT", "30000")
