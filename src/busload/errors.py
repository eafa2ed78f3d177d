"""Every error that busload raises on purpose. Each has a stable `code` for programs to match."""

import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# A task's exception can quote anything, and is stored like a result.
_MAX_STORED_CHARS = 4096


def install_hint(extra: str) -> str:
    """This interpreter's pip finds busload installed, so it needs no checkout and only adds the extra."""
    return (
        f"install busload's [{extra}] extra: {shlex.quote(sys.executable)} -m pip install 'busload[{extra}]'"
    )


class BusloadError(Exception):
    """The base of them all. The message says what went wrong and what to do about it."""

    code = "error"

    def __init__(self, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        if code is not None:
            self.code = code

    def as_dict(self) -> dict[str, Any]:
        error = {"code": self.code, "message": self.message[:_MAX_STORED_CHARS]}
        return error if self.param is None else {**error, "param": self.param}


class ConfigurationError(BusloadError):
    """A setting, or the machine, does not allow what was asked."""

    code = "configuration"


class ModelLoadError(BusloadError):
    """A worker could not load its model or task."""

    code = "model_load_failed"


class InvalidRequest(BusloadError, ValueError):
    """The request is malformed; `param` names the field where one is at fault."""

    code = "invalid_request"


class RequestTooLarge(InvalidRequest):
    """The request is past a size limit."""

    code = "request_too_large"


class UnknownModel(BusloadError, LookupError):
    """No worker has registered this model or task."""

    code = "model_not_found"


class UnknownRequest(BusloadError, LookupError):
    """Redis has no request with this id, or no longer has its result."""

    code = "request_not_found"


class Conflict(BusloadError):
    """The `request_id` belongs to another body, or a pinned fingerprint is not the model's."""

    code = "conflict"


class Overloaded(BusloadError):
    """The lane, or Redis, is full. Nothing was queued; try again in `retry_after` seconds."""

    code = "overloaded"

    def __init__(self, message: str, *, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Allowance(NamedTuple):
    """One of a tenant's limits, at the moment of a refusal."""

    limit: int
    remaining: int
    reset_after: float  # seconds until all of it is free again


class RateLimited(Overloaded):
    """The tenant is past a limit. `limits` holds those that it has: "requests", "tokens", "queued_items"."""

    code = "rate_limit_exceeded"

    def __init__(
        self, message: str, *, retry_after: float = 1.0, limits: Mapping[str, Allowance] | None = None
    ) -> None:
        super().__init__(message, retry_after=retry_after)
        self.limits = dict(limits or {})


class RedisUnavailable(BusloadError, ConnectionError):
    """Redis could not be reached in time."""

    code = "redis_unavailable"


class ResultTimeout(BusloadError, TimeoutError):
    """The wait ended first. The request itself goes on."""

    code = "timeout"


class ItemError(BusloadError):
    """One item failed. It stands in that item's slot, and leaves the others alone."""

    code = "model_error"


class RequestFailed(BusloadError):
    """The request ended as `failed`. If that is because every item failed, `items` says why each did."""

    code = "failed"

    def __init__(
        self,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        items: Sequence[ItemError] = (),
    ) -> None:
        super().__init__(message, code=code, param=param)
        self.items = list(items)


class RequestCancelled(BusloadError):
    """The request ended as `cancelled`."""

    code = "cancelled"


class RequestExpired(BusloadError):
    """The request ended as `expired`."""

    code = "expired"


class TransientError(BusloadError):
    """Raised by an engine or a batched task when the same call may well succeed later."""

    code = "transient"

    def __init__(self, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class JobError(BusloadError):
    """A file job cannot start or go on."""

    code = "job_error"
