"""The fixed limits on one request. Limits on a queue are settings of its workers."""

MAX_ITEMS = 2048
MAX_TEXT_CHARS = 1_000_000
MAX_REQUEST_BYTES = 16 * 2**20
MAX_NESTING = 64
# Strings, arrays and objects. Each takes two or three bytes to send, and sixty or more to hold.
MAX_JSON_NODES = 500_000
MAX_TASK_COST = 10**9  # the tokens of one input
MAX_EXPIRES_SECONDS = 365 * 86400

MAX_TOOLS = 128
MAX_BIASED_TOKENS = 1024
# These two are for a request's constraint and its tools' schemas together.
MAX_CONSTRAINT_CHARS = 500_000
MAX_CHECK_SECONDS = 2

# Room for 2,048 vectors of 4,096 numbers, written out as floats.
MAX_RESULT_BYTES = 128 * 2**20
# Celery publishes a result whole, and by default Redis drops a subscriber that is 32 MiB behind.
MAX_STOCK_RESULT_BYTES = 16 * 2**20
