"""The contract between producers and workers: bodies, messages, results and their limits."""
