"""Continuous batching: sequences, the KV blocks that they hold, and drafts of their next tokens."""
