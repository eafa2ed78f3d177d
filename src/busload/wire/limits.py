"""The fixed limits on one request. Limits on a queue are settings of its workers."""

MAX_ITEMS = 2048
MAX_TEXT_CHARS = 1_000_000
MAX_REQUEST_BYTES = 16 * 2**20
MAX_NESTING = 64
MAX_EXPIRES_SECONDS = 365 * 86400

# Celery publishes a result whole, and by default Redis drops a subscriber that is 32 MiB behind.
MAX_STOCK_RESULT_BYTES = 16 * 2**20
