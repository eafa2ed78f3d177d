"""What an error from Redis means for the user."""

from redis import exceptions

from busload.errors import BusloadError, ConfigurationError, Overloaded, RedisUnavailable
from busload.store.connection.address import Address

REDIS_ERRORS = (exceptions.RedisError, OSError)

_TRANSIENT = ("BUSY", "LOADING", "MISCONF", "MASTERDOWN", "NOREPLICAS")


class NoPrimary(exceptions.ConnectionError):
    """No Sentinel named the primary. It is an error of redis-py's, so that Celery too tries again."""

    def __init__(self, message: str, *, misconfigured: bool) -> None:
        super().__init__(message)
        self.misconfigured = misconfigured


def describe(error: BaseException, address: Address) -> str:
    """An error's own words, without any password."""
    text = str(error).rstrip(".") or "no answer in time"
    for login in (address, *address.sentinels):
        if login.password:
            text = text.replace(login.password, "***")
    return text


def is_read_only(error: BaseException) -> bool:
    """Whether the node is a replica, or became one during a WAIT."""
    signs = ("READONLY", "UNBLOCKED", "WAIT cannot be used with replica")
    return isinstance(error, exceptions.ReadOnlyError) or str(error).startswith(signs)


def diagnose(error: BaseException, address: Address) -> BusloadError:
    """`RedisUnavailable` or `Overloaded` if waiting may help, and otherwise `ConfigurationError`."""
    text = describe(error, address)
    cause = error.__cause__ or error  # redis.asyncio wraps whatever is raised as it connects
    if isinstance(cause, NoPrimary) and cause.misconfigured:
        return ConfigurationError(f"the Sentinels of {address} do not name its primary ({text})")
    if isinstance(error, exceptions.AuthenticationError):
        return ConfigurationError(f"Redis at {address} refused the login; check the URL's user and password")
    if "on cluster" in text or "in cluster mode" in text or isinstance(error, exceptions.ClusterError):
        return ConfigurationError(
            f"{address} is a Redis Cluster, which busload does not support: one script must reach "
            "a request's queue, record and result together. Use a single Redis or Valkey"
        )
    if "unexpected symbol near '#'" in text:
        return ConfigurationError(f"Redis at {address} is too old; busload needs version 7 or later")
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return ConfigurationError(f"the certificate of {address} is not trusted ({text}); set ssl_ca_certs")
    if text.startswith("unknown command 'EVALSHA'"):
        return ConfigurationError(f"{address} runs no scripts. If it is a Sentinel, use a sentinel:// URL")
    if text.startswith("FORMAT old"):
        return ConfigurationError(
            f"Redis at {address} holds an earlier release's data; stop that, and run `busload migrate`",
            code="old_store",
        )
    if text.startswith("FORMAT"):
        return ConfigurationError(f"Redis at {address} holds a later release's data; upgrade busload")
    if is_read_only(error):
        return RedisUnavailable(f"Redis at {address} is a read-only replica; busload needs the primary")
    if isinstance(error, exceptions.OutOfMemoryError):
        return Overloaded(out_of_memory(address))
    is_transient = text.startswith(_TRANSIENT) or isinstance(error, exceptions.MasterDownError)
    if isinstance(error, exceptions.ResponseError) and not is_transient:
        return ConfigurationError(f"Redis at {address} refused a command: {text}")
    hint = "start one with `busload up`, or set" if address.is_started_by_up else "check"
    return RedisUnavailable(f"cannot reach Redis at {address} ({text}); {hint} BUSLOAD_REDIS_URL")


def out_of_memory(address: Address) -> str:
    return f"Redis at {address} is out of memory, so new requests are refused; `busload status` shows why"
