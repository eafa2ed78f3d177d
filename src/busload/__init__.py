"""Durable, batched embedding, generation and rerank on Redis-backed Celery queues."""
