"""What a backend's complaint means for us.

A complaint may quote the caller's text or our key, so it is searched for known words and never repeated.
"""

import re
import time
from collections.abc import Collection
from email.utils import parsedate_to_datetime

from busload.errors import ItemError, TransientError
from busload.workers.engines.protocol import STREAM_INTERRUPTED

Failure = ItemError | TransientError

LONGEST_RETRY_AFTER = 120.0

_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|max(imum)?[ _](model|input)[ _]len|too (long|large)"
    r"|less than \d+ (tokens|characters)",
    re.I,
)
# A complaint that mentions one of these says little: they are plain words, and in every call.
_EVER_PRESENT = frozenset(
    {"model", "input", "inputs", "prompt", "messages", "query", "documents", "texts", "stream"}
)


class Refused(ItemError):
    """The backend will not take this call, however often it is made."""

    code = "backend_refused"


class Misconfigured(Refused):
    """The fault lies with the URL, the key or the model's name, and not with any item."""

    code = "backend_misconfigured"


class Crashed(TransientError):
    """A fault inside the backend: it may be sick, or may have choked on one item."""


class Throttled(TransientError):
    """A 429: the backend is up, and wants fewer calls."""


class Unreachable(TransientError):
    """The call never got its turn, so it cannot be what broke the backend."""


# text-embeddings-inference answers 424 when its model fails.
_TRANSIENT = {
    408: TransientError,
    409: TransientError,
    424: Crashed,
    425: TransientError,
    429: Throttled,
    500: Crashed,
}


def interrupted(cause: str) -> ItemError:
    message = f"{cause} in mid-answer, and this backend cannot continue an answer; send the request again"
    return ItemError(message, code=STREAM_INTERRUPTED)


def diverged() -> ItemError:
    message = (
        "the answer broke off, and the backend answered otherwise when it was asked again; "
        "send the request again, with a seed or a temperature of 0 if it should survive that"
    )
    return ItemError(message, code=STREAM_INTERRUPTED)


def unreadable() -> Refused:
    return Refused("the backend's reply is not in OpenAI's format", code="backend_bad_reply")


def too_long(symptom: str) -> Refused:
    advice = "split it, or let a backend that can do so cut it, with truncate=true or `worker --truncate`"
    return Refused(f"{symptom}: the text is too long for its model; {advice}", code="input_too_long")


def unsupported(param: str, symptom: str) -> Refused:
    return Refused(f"the backend {symptom}; leave {param} out", code="unsupported_parameter", param=param)


def explain(status: int, complaint: str, sent: Collection[str], retry_after: str = "") -> Failure:
    """The error for a call with the fields `sent` that was answered with `status`."""
    answered = f"the backend answered {status}"
    if status in (401, 403):
        return Misconfigured(f"{answered}; check the worker's BUSLOAD_BACKEND_API_KEY")
    if status in (404, 405) or status < 400:
        return Misconfigured(f"{answered}; check --backend-url, and that it serves this model on this route")
    # llama.cpp reports an overlong input as a 500.
    if status == 413 or (status in (400, 422, 500) and _TOO_LONG.search(complaint)):
        if {"prompt", "messages"}.isdisjoint(sent):
            return too_long(answered)
        return Refused(f"{answered}: the text is too long for its model; shorten it", code="prompt_too_long")
    if status in _TRANSIENT or (status >= 500 and status != 501):
        return _TRANSIENT.get(status, TransientError)(answered, retry_after=_pause(retry_after))
    mentioned = dict.fromkeys(re.findall(r"\w+", complaint))
    blamed = [word for word in mentioned if word in sent and word not in _EVER_PRESENT]
    if blamed:
        return Refused(f"{answered}, and objects to {' or '.join(blamed)}", param=blamed[0])
    return Refused(f"{answered}; its own log may say why")


def _pause(header: str) -> float | None:
    """Retry-After gives seconds or a date."""
    is_number = re.fullmatch(r"[0-9]+(\.[0-9]+)?", header)
    try:
        seconds = float(header) if is_number else parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return None
    return min(max(seconds, 0.0), LONGEST_RETRY_AFTER)
