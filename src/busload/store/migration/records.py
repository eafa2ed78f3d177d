"""One old request in today's form: its record, its message and its blobs."""

import re
from binascii import a2b_base64, b2a_base64
from dataclasses import dataclass
from typing import Any

import orjson

from busload.store import keys
from busload.store.migration import old_keys
from busload.store.migration.steps import Step
from busload.store.records import Line
from busload.store.scripts import LARGE_BYTES
from busload.wire import messages
from busload.wire.lanes import LANES
from busload.wire.models import kind_of_queue
from busload.wire.results import OPEN
from busload.wire.tagged import Packer

# How an admitted message began. For one that was stored in pieces, no more than this stood in line.
ADMITTED = re.compile(rb'\{"headers":\{"busload":1,"id":"([^"]+)"')

_NUMBERS = ("items", "arrived", "ttl", "deaths", "seam")
_TEXTS = ("fingerprint", "replid")
_NO_DIGEST = b"none"  # of a request whose id nobody else could know
_TOKENS_PER_ITEM = 64
_MARKING_INBOX = b"busload:inbox:tells:"  # any other client read events without marking them as shown


def line_of(queue: str, number: int, tenants: list[str]) -> Line:
    """The line that takes the place of a numbered list. `tenants` are in the order of their numbers."""
    return Line(number % len(LANES), tenants[number // old_keys.LISTS_PER_TENANT], queue)


@dataclass
class OldRequest:
    id: str
    fields: dict[bytes, bytes]  # of its record
    tenants: list[str]

    @property
    def state(self) -> str:
        return self.fields[b"state"].decode()

    @property
    def is_open(self) -> bool:
        return self.state in OPEN

    @property
    def arrived(self) -> int:
        return int(self.fields[b"arrived"])

    @property
    def line(self) -> Line | None:
        """None for an id that was revoked unseen."""
        if b"queue" not in self.fields:
            return None
        return line_of(self.fields[b"queue"].decode(), int(self.fields[b"lane"]), self.tenants)

    def queue(self, step: Step) -> None:
        """Put an open request at the front of its line."""
        record, message = self._open_record()
        if record["life"] == "stock" or "retains" in record or len(message) > LARGE_BYTES:
            self._store_blobs(step, record, message)
        else:
            step.messages.append(message)
        self._replace(step, record, line=record["line"])

    def delay(self, step: Step, eta: int) -> None:
        record, message = self._open_record()
        self._store_blobs(step, record, message)
        self._replace(step, record, eta=eta)

    def conclude(self, step: Step, expires: int) -> None:
        record = self._record() | self._ending()
        if b"result" in self.fields:  # its callbacks are yet to be sent
            self._store_blobs(step, record, self.fields[b"message"], self.fields[b"result"])
            step.run.append(("ZADD", keys.OUTBOX, "NX", 0, self.id))
        else:
            record["expires"] = expires
        if "retains" in record:
            self._store_blobs(step, record, self._message(b"retained"))
            step.run.append(("PEXPIREAT", keys.blob_key(self.id, 1), expires))
        self._replace(step, record)

    def _replace(self, step: Step, record: dict[str, Any], **place: Any) -> None:
        step.expect.append((("HGET", keys.RECORD + self.id, "state"), self.state))
        step.requests.append({"record": record, **place})

    def _store_blobs(self, step: Step, record: dict[str, Any], *blobs: bytes) -> None:
        record["blobs"], record["size"] = len(blobs), len(blobs[0])
        step.run += [("SET", keys.blob_key(self.id, number), blob) for number, blob in enumerate(blobs, 1)]

    def _record(self) -> dict[str, Any]:
        fields = self.fields
        record: dict[str, Any] = {"id": self.id, "state": self.state}
        if not (line := self.line):
            return record
        record.update(line=str(line), life=self._life(), digest=self._digest(), size=0)
        record.update((name, int(value)) for name in _NUMBERS if (value := fields.get(name.encode())))
        record.update((name, value.decode()) for name in _TEXTS if (value := fields.get(name.encode())))
        if b"retained" in fields:
            record["retains"] = True
        if b"used" in fields:
            record["prompt"], record["completion"], record["cached"] = orjson.loads(fields[b"used"])
        return record

    def _open_record(self) -> tuple[dict[str, Any], bytes]:
        fields, record, message = self.fields, self._record(), self._message(b"message")
        record["size"] = len(message)
        record["tokens"] = int(fields.get(b"tokens") or record["items"] * _TOKENS_PER_ITEM)
        record.update(
            (name, int(value)) for name in ("bytes", "deadline") if (value := fields.get(name.encode()))
        )
        watchers = fields.get(b"watchers", b"").split()
        may_be_shown = b"shown" in fields or not all(each.startswith(_MARKING_INBOX) for each in watchers)
        if may_be_shown and "fingerprint" in record:
            record["shown"] = True
        return record, message

    def _ending(self) -> dict[str, Any]:
        """From the words: time, error, and a worker's queue_ms, compute_ms, batch size, tokens and name."""
        if b"ending" not in self.fields:
            return {}
        ended, error, *work = self.fields[b"ending"].decode().split(" ", 7)
        facts: dict[str, Any] = {"ended": int(ended)}
        if error != "-":
            facts["error"] = error
        if work:
            *timing, prompt, completion, worker = work
            facts.update(work=" ".join([*timing, worker]), prompt=int(prompt), completion=int(completion))
        return facts

    def _life(self) -> str:
        if b"digest" not in self.fields:
            return "stock"
        return "transient" if self.fields[b"digest"] == _NO_DIGEST else "kept"

    def _digest(self) -> str:
        digest = self.fields.get(b"digest", _NO_DIGEST)
        return "" if digest == _NO_DIGEST else digest.decode()

    def _message(self, field: bytes) -> bytes:
        count = sum(name.startswith(b"piece:") for name in self.fields)
        message = b"".join(self.fields[b"piece:%d" % number] for number in range(count)) or self.fields[field]
        return message if self._life() == "stock" else convert_message(message, self._digest())


def convert_message(message: bytes, digest: str) -> bytes:
    """An admitted message, which now begins with its digest."""
    envelope = orjson.loads(message)
    headers = envelope["headers"]
    del headers["busload"]
    envelope["headers"] = {"busload": messages.VERSION, "digest": digest, **headers}
    kind = kind_of_queue(envelope["properties"]["delivery_info"]["routing_key"])
    if kind in ("embed", "classify", "task"):
        arguments, kwargs, canvas = orjson.loads(a2b_base64(envelope["body"]))
        if kind == "task":
            kwargs = Packer(0).pack(kwargs)  # nothing in it was a tag, though it may look like one
        else:
            kwargs.setdefault("truncate", True)  # which was the default
        envelope["body"] = b2a_base64(orjson.dumps([arguments, kwargs, canvas]), newline=False).decode()
    return orjson.dumps(envelope)
