"""Errors as HTTP replies."""

import math

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from busload.errors import BusloadError, InvalidRequest, Overloaded, RateLimited, RequestTooLarge
from busload.producers.gateway.http.error_forms import FORM_OF_PATH, OPENAI_ERRORS, status_of
from busload.producers.gateway.http.payloads import json_reply

EXPECTED = (BusloadError, HTTPException, RequestValidationError)  # any other exception is a bug


async def handle(request: Request, error: Exception) -> Response:
    reply = error_reply(_as_busload_error(error), request.scope["path"])
    if isinstance(error, HTTPException):
        reply.headers.update(error.headers or {})
    return reply


def error_reply(error: BusloadError, path: str) -> Response:
    """In the form of the API that this path belongs to."""
    status, body = FORM_OF_PATH.get(path, OPENAI_ERRORS).render(error)
    reply = json_reply(body, status)
    reply.headers.update(_headers(error))
    return reply


def _as_busload_error(error: Exception) -> BusloadError:
    match error:
        case BusloadError():
            return error
        case RequestValidationError():
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"][1:]))[:100] or None
            return InvalidRequest(f"{param or 'the body'}: {first['msg']}", param=param)
        case HTTPException(status_code=404):
            return BusloadError("there is no such route; /docs lists them", code="not_found")
        case HTTPException(status_code=405):
            return BusloadError("this route takes another method; see /docs", code="method_not_allowed")
        case HTTPException():
            return (RequestTooLarge if error.status_code == 413 else InvalidRequest)(error.detail)
    return BusloadError("the gateway failed; its log says where", code="internal_error")


def _headers(error: BusloadError) -> dict[str, str]:
    if isinstance(error, RateLimited):
        return _rate_limit_headers(error)
    match status_of(error):
        case 401:
            return {"www-authenticate": "Bearer"}
        case 409:  # OpenAI's clients otherwise take it for a lock timeout, and repeat the call
            return {"x-should-retry": "false"}
        case 503:
            return {"retry-after": str(math.ceil(error.retry_after if isinstance(error, Overloaded) else 1))}
    return {}


def _rate_limit_headers(error: RateLimited) -> dict[str, str]:
    headers = {"retry-after": str(max(1, math.ceil(error.retry_after)))}
    for what, allowance in error.limits.items():
        name = what.replace("_", "-")
        headers[f"x-ratelimit-limit-{name}"] = str(allowance.limit)
        headers[f"x-ratelimit-remaining-{name}"] = str(allowance.remaining)
        headers[f"x-ratelimit-reset-{name}"] = _duration(allowance.reset_after)
    return headers


def _duration(seconds: float) -> str:
    """As OpenAI writes one, which is Go's way: 20ms, 1.5s, 6m0s."""
    if 0 < (milliseconds := math.ceil(seconds * 1000)) < 1000:
        return f"{milliseconds}ms"
    minutes, milliseconds = divmod(milliseconds, 60_000)
    return (f"{minutes}m" if minutes else "") + f"{milliseconds / 1000:g}s"
