"""Every old request is converted: first those in line, and then all that are left."""

import heapq
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from busload.store import keys
from busload.store.connection.blocking import Connection
from busload.store.migration import old_keys
from busload.store.migration.records import ADMITTED, OldRequest, line_of
from busload.store.migration.steps import PAGE, Step, read_some, scan
from busload.store.records import BARE_RECORD_MS, Line
from busload.store.scripts import Words, as_dict, milliseconds


@dataclass
class _Listed:
    key: str  # of its list
    message: bytes
    request: OldRequest | None  # None for a stock message that no worker has seen

    @property
    def arrived(self) -> float:
        return self.request.arrived if self.request and self.request.line else math.inf


class Requests:
    def __init__(self, connection: Connection, tenants: list[str]) -> None:
        self._connection, self._tenants = connection, tenants

    def convert_lists(self) -> None:
        lists = defaultdict[Line, set[str]](set)
        for found in scan(self._connection, f"busload*{keys.LANE_SEPARATOR}*", "list"):
            for key in found:
                if parsed := old_keys.parse_list(key):
                    lists[line_of(*parsed, self._tenants)].add(key)
        for line, own in lists.items():
            while step := self._plan_merge(line, sorted(own)):
                step.take(self._connection)

    def convert_unlisted(self) -> None:
        """The final and the delayed. Then those that were running, so that the oldest ends up in front."""
        running: dict[str, int] = {}
        for found in scan(self._connection, f"{keys.RECORD}*", "hash"):
            running |= self._convert([key.removeprefix(keys.RECORD) for key in found], requeue=False)
        self._convert(sorted(running, key=running.__getitem__, reverse=True), requeue=True)

    def _convert(self, ids: list[str], *, requeue: bool) -> dict[str, int]:
        """Returns the running ones that it left, each with its arrival."""
        left = {}
        while ids:
            step, page = Step(), self._read(ids[:PAGE])
            requests = [request for request in page if request]
            for request, (eta, expires) in zip(requests, self._read_times(requests), strict=True):
                if not request.is_open:
                    request.conclude(step, expires)
                elif eta:
                    request.delay(step, eta)
                elif requeue:
                    request.queue(step)
                else:
                    left[request.id] = request.arrived
            if step.take(self._connection):
                ids = ids[len(page) :]
        return left

    def _plan_merge(self, line: Line, lists: list[str]) -> Step | None:
        """Move the youngest old messages to the front of the line, ahead of what stock Celery adds."""
        lengths = dict(zip(lists, self._connection.pipeline([("LLEN", key) for key in lists]), strict=True))
        if not any(lengths.values()):
            return None
        step = Step(expect=[(("LLEN", key), length) for key, length in lengths.items()])
        pages = {key: self._read_page(key, length) for key, length in lengths.items() if length}
        taken, ids = dict.fromkeys(pages, 0), set()
        for listed in heapq.merge(*pages.values(), key=lambda listed: listed.arrived, reverse=True):
            request = listed.request
            if not (request and request.line):
                step.requests.append({"line": str(line)})
                step.messages.append(listed.message)
            elif request.state == "queued" and request.line == line and request.id not in ids:
                request.queue(step)
                ids.add(request.id)
            # Any other message was withdrawn, or repeats another.
            taken[listed.key] += 1
            if taken[listed.key] == len(pages[listed.key]):
                break  # its next page may be younger than the others' rest
        step.run += [("LTRIM", key, count, -1) for key, count in taken.items()]
        return step

    def _read_page(self, key: str, length: int) -> list[_Listed]:
        """From the back of the list."""
        replies = read_some(self._connection, [[("LINDEX", key, at)] for at in range(min(length, PAGE))])
        messages = [message for [message] in replies if message is not None]
        requests = self._read([_id_of(message) for message in messages])
        return [_Listed(key, message, request) for message, request in zip(messages, requests, strict=False)]

    def _read(self, ids: list[str]) -> list[OldRequest | None]:
        """The first few. None stands for one that has no old record."""
        replies = read_some(self._connection, [[("HGETALL", keys.RECORD + each)] for each in ids])
        return [
            OldRequest(request_id, as_dict(reply[0]), self._tenants) if reply and reply[0] else None
            for request_id, reply in zip(ids, replies, strict=False)
        ]

    def _read_times(self, requests: list[OldRequest]) -> Iterator[tuple[int, int]]:
        """For each, its eta or 0; and when it expires, if it is final."""
        commands: list[Words] = [("TIME",)]
        for request in requests:
            commands.append(("ZSCORE", old_keys.aside(old_keys.DELAYED), request.id))
            commands.append(("PEXPIRETIME", keys.RECORD + request.id))
            commands.append(("PEXPIRETIME", keys.RESULT + request.id))
        time, *replies = self._connection.pipeline(commands)
        for eta, of_record, of_result in zip(replies[::3], replies[1::3], replies[2::3], strict=True):
            # The record of a withdrawn message had no expiry.
            expires = next(at for at in (of_record, of_result, milliseconds(time) + BARE_RECORD_MS) if at > 0)
            yield int(eta or 0), expires


def _id_of(message: bytes) -> str:
    """Or "", which is nobody's, if it is no Celery message."""
    if admitted := ADMITTED.match(message):
        return admitted[1].decode(errors="replace")
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        request_id = json.loads(message)["headers"]["id"]  # orjson refuses some stock messages
        if isinstance(request_id, str) and request_id.isascii():
            return request_id
    return ""
