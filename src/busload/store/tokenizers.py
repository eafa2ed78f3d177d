"""Where a version's tokenizer is kept, for producers that must count tokens."""

from busload.store import keys
from busload.store.connection.blocking import Connection
from busload.wire.models import ModelInfo

# How long a tokenizer outlives its last worker. A job can then start while its workers are scaled to zero.
_LIFETIME_MS = 7 * 86_400_000


def tokenizer_key(model: ModelInfo) -> str:
    return keys.queue_key(keys.version_queue(model.queue, model.fingerprint or ""), "tokenizer")


def keep_tokenizer(connection: Connection, model: ModelInfo, packed: bytes, *, replace: bool) -> None:
    """Put off a tokenizer's expiry. It is uploaded only to `replace` it, or if Redis lacks it."""
    if replace or not connection.call("PEXPIRE", tokenizer_key(model), _LIFETIME_MS):
        connection.call("SET", tokenizer_key(model), packed, "PX", _LIFETIME_MS)
