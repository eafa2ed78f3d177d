"""Celery protocol v2 messages, in JSON, as kombu keeps them in Redis.

Built and read directly, because `send_task` costs twenty times as much. tests/workers/celery_node holds both
directions against the installed Celery.
"""

from binascii import a2b_base64, b2a_base64
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import orjson

from busload.errors import InvalidRequest, RequestTooLarge
from busload.wire import fast_base64
from busload.wire.bodies import Body
from busload.wire.json_reader import read_json
from busload.wire.tenants import DEFAULT_TENANT, NAME_RULE, TENANT_HEADER, TENANT_NAME

VERSION = 3

# A Lua pattern for how `encode_message` begins, by which the scripts find a digest and an id without parsing.
ADMITTED_PATTERN = '^{"headers":{"busload":3,"digest":"([^"]*)","id":"([^"]+)"'

# A property of a callback whose queue a worker had to guess: when it was sent, in Unix seconds.
SENT_AT = "busload_sent_at"

# A header that workers ignore: what a producer wants to know of its request later.
NOTE = "busload_note"

_NO_CANVAS = b'{"callbacks":null,"errbacks":null,"chain":null,"chord":null}'
_LONG_BODY = 2**16
_FRAME_NODES = 7  # what `encode_message` puts around a body


class UnreadableMessage(InvalidRequest):
    code = "unreadable_message"


def encode_message(
    request_id: str,
    digest: str,
    task: str,
    queue: str,
    priority: int,
    kwargs: bytes,
    headers: Mapping[str, str],
) -> bytes:
    body = b"[[],%b,%b]" % (kwargs, _NO_CANVAS)
    envelope = {
        "headers": {
            "busload": VERSION,
            "digest": digest,
            "id": request_id,
            "lang": "py",
            "task": task,
            **headers,
        },
        "content-type": "application/json",
        "content-encoding": "utf-8",
        "properties": {
            "correlation_id": request_id,
            "delivery_tag": request_id,
            "delivery_info": {"exchange": "", "routing_key": queue},
            "priority": priority,
            "body_encoding": "base64",
        },
    }
    # Base64 has nothing to escape, and orjson would take a millisecond a megabyte to find that out.
    encoded = b2a_base64(body, newline=False) if len(body) <= _LONG_BODY else fast_base64.b64encode(body)
    return b'%b,"body":"%b"}' % (orjson.dumps(envelope)[:-1], encoded)


@dataclass(slots=True)
class Message:
    headers: dict[str, Any]
    properties: dict[str, Any]
    args: list[Any]
    kwargs: dict[str, Any]
    embed: dict[str, Any]  # Celery's word for callbacks, errbacks, chain and chord
    too_large: str | None = None  # why its args and kwargs were left unread

    @property
    def admitted(self) -> bool:
        """Whether it came through a busload client, and not as a bare push."""
        return "busload" in self.headers

    @property
    def tenant(self) -> str:
        if (name := self.headers.get(TENANT_HEADER)) is None:
            return DEFAULT_TENANT
        if not (isinstance(name, str) and TENANT_NAME.fullmatch(name)):
            raise UnreadableMessage(f"its {TENANT_HEADER} header is no tenant's name, which is {NAME_RULE}")
        return name

    @property
    def has_canvas(self) -> bool:
        return any(self.embed.values())

    def time(self, header: str) -> float | None:
        """The `eta` or `expires` header, as Unix time."""
        if not (text := self.headers.get(header)):
            return None
        try:
            moment = datetime.fromisoformat(text)
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        except (TypeError, ValueError, OverflowError):
            raise UnreadableMessage(f"its {header} header is not an ISO 8601 time") from None

    def body(self, model: type[Body]) -> Body:
        if self.too_large:
            raise RequestTooLarge(self.too_large)
        if len(self.args) > 1:
            raise InvalidRequest(f"got {len(self.args)} positional arguments; pass the body as kwargs")
        return model.parse(model.chained(self.kwargs, self.args[0]) if self.args else self.kwargs)


def decode_message(raw: bytes) -> Message:
    """Raises `UnreadableMessage`, in words that quote none of it."""
    try:
        envelope = read_json(raw)
        headers, properties, body = envelope["headers"], envelope["properties"], envelope["body"]
        if envelope["content-type"] != "application/json" or headers.get("compression"):
            raise UnreadableMessage("busload reads only uncompressed JSON; send it with serializer='json'")
        encoded = (
            _from_base64(body, headers) if properties.get("body_encoding") == "base64" else body.encode()
        )
        try:
            args, kwargs, embed = read_json(encoded, spare_nodes=_FRAME_NODES)
        except RequestTooLarge as error:
            return Message(headers, properties, [], {}, _embed_alone(encoded), error.message)
        if not (isinstance(args, list) and isinstance(kwargs, dict) and isinstance(embed or {}, dict)):
            raise ValueError
    except UnreadableMessage:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise UnreadableMessage("it is not a Celery v2 message") from None
    return Message(headers, properties, args, kwargs, embed or {})


def _from_base64(body: str, headers: Mapping[str, Any]) -> bytes:
    """Other threads get the GIL during a long one. Only our own is sure to have no line breaks."""
    if len(body) <= _LONG_BODY or "busload" not in headers:
        return a2b_base64(body)
    return fast_base64.decode(body)


def _embed_alone(encoded: bytes) -> dict[str, Any]:
    """The last of a body's three parts. The rest of a chain must hear of a failure, or its callers hang."""
    _, opening, rest = encoded.rpartition(b'{"callbacks"')
    with suppress(ValueError):
        return dict(read_json(opening + rest[:-1])) if opening else {}
    return {}
