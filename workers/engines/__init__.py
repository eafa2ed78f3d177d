"""Engines run models and know nothing of queues. `protocol` says what one must do."""
