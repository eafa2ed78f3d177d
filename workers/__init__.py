"""The Celery worker that drains a queue into an engine."""
