"""From a request's values to what is stored for it, and where and when that is encoded."""

import time
from collections import deque
from collections.abc import Iterable
from functools import partial
from itertools import chain

from busload.errors import BusloadError, ItemError, RequestExpired, RequestFailed
from busload.kinds import KINDS, AnyKind
from busload.store import keys
from busload.store.blobs import Upload
from busload.store.claims import Update
from busload.store.history import Work
from busload.store.leases import Lease
from busload.wire.json_writer import PIECE_BYTES, Written, is_large
from busload.wire.lanes import LANES
from busload.wire.messages import UnreadableMessage
from busload.wire.results import Json, Usage, encode_failure, encode_success
from busload.wire.text import mend_all
from busload.workers.engines.protocol import Item
from busload.workers.runtime import streams
from busload.workers.runtime.intake import check_stock_size
from busload.workers.runtime.lane_threads import LaneThreads
from busload.workers.runtime.progress import Progress
from busload.workers.runtime.request import PartialAnswer, Request, detached

# The drain thread spends no longer than this on small results before it settles them.
_SLICE_SECONDS = 0.02
# One settle carries no more than this, so that it holds up neither Redis nor the next.
_MAX_UPDATES, _MAX_SETTLE_BYTES = 256, 2**20
# A lane is not claimed from while it has this many large results to store.
_MAX_ENCODING = 64
_UPLOAD_SECONDS, _RETRY_SECONDS = 60, 0.1


class Replies:
    """What Redis has yet to hear of the held requests.

    Small results are encoded on the drain thread, in short slices. Large ones are encoded and uploaded on
    their lane's thread.
    """

    def __init__(self, progress: Progress, threads: LaneThreads) -> None:
        self._progress, self._threads = progress, threads
        # A request with news is in one of these three.
        self._changed: dict[Request, None] = {}
        self._encoding = [set[Request]() for _ in LANES]
        self._final: dict[Request, Update] = {}  # until it is dropped
        self._encoded = deque[tuple[Request, Update]]()  # from the lanes' threads

    @property
    def ready(self) -> bool:
        """Whether there is more to settle at once."""
        return bool(self._changed or self._final)

    @property
    def pending(self) -> bool:
        return self.ready or any(self._encoding)

    def room(self, wanted: list[int]) -> list[int]:
        """Claim nothing for a lane whose results come faster than they can be stored."""
        if len(self._final) > _MAX_UPDATES:
            return [0 for _ in LANES]
        return [wanted[lane] if len(self._encoding[lane]) < _MAX_ENCODING else 0 for lane in LANES]

    def add(self, requests: Iterable[Request]) -> None:
        """Note that these have news, which replaces any earlier result."""
        for request in requests:
            self.drop(request)
            self._changed[request] = None

    def drop(self, request: Request) -> None:
        self._changed.pop(request, None)
        self._encoding[request.claim.lane].discard(request)
        self._final.pop(request, None)

    def collect(self) -> dict[Request, Update]:
        """The updates that are ready. They come again until `note_settled`, and a final one until `drop`."""
        while self._encoded:
            request, update = self._encoded.popleft()
            if request in self._encoding[request.claim.lane]:
                self._encoding[request.claim.lane].remove(request)
                self._final[request] = update
        running = {}
        stop = time.monotonic() + _SLICE_SECONDS
        for request in sorted(self._changed, key=lambda request: request.claim.lane):
            if request.eta is not None or not request.done:
                running[request] = _news(request)
            elif time.monotonic() < stop:
                self._finish(request)
        return _within_one_settle(running | self._final)

    def note_settled(self, updates: dict[Request, Update]) -> None:
        for request, update in updates.items():
            self._changed.pop(request, None)
            request.stream.stored += len(update.events)
            request.stream.unsent = []

    def _work_on(self, request: Request, lease: Lease) -> None:
        if request.dropped:
            return
        update = _ending(request, large=True)
        upload = Upload(update.result, _UPLOAD_SECONDS)
        while not (update.upload or request.dropped):
            with self._progress.attempt("store a large result"):
                if lease.upload(upload):
                    update.upload, update.result = upload.key, b""
            if not update.upload:
                time.sleep(_RETRY_SECONDS)
        self._encoded.append((request, update))

    def _finish(self, request: Request) -> None:
        del self._changed[request]
        if request.error is None and _is_large(request):
            self._encoding[request.claim.lane].add(request)
            self._threads.put(request.claim.lane, partial(self._work_on, request))
        else:
            self._final[request] = _ending(request, large=False)


def _is_large(request: Request) -> bool:
    kind = KINDS[request.model.kind]
    if kind.unbounded:
        return any(map(is_large, request.values))
    return (request.stream.size if kind.streams else request.expected_bytes) > PIECE_BYTES


def work_on(request: Request) -> Work:
    """What has been spent on a request, whether or not it is done."""
    return Work(
        streams.usage(request) if KINDS[request.model.kind].streams else _usage(request),
        request.timing,
        request.error.code if request.error else None,
    )


def _within_one_settle(updates: dict[Request, Update]) -> dict[Request, Update]:
    """The most urgent."""
    taken, size = dict[Request, Update](), 0
    for request in sorted(updates, key=lambda request: request.claim.lane)[:_MAX_UPDATES]:
        taken[request] = updates[request]
        if (size := size + len(taken[request].result)) >= _MAX_SETTLE_BYTES:
            break
    return taken


def _news(request: Request) -> Update:
    work = Work(streams.usage(request)) if request.stream.unsent else None
    fingerprint = request.model.fingerprint or ""
    return Update(
        request.claim, request.stream.unsent, request.stream.stored, fingerprint, work, eta=request.eta
    )


def _ending(request: Request, *, large: bool) -> Update:
    update = _news(request)
    update.callbacks = request.message is not None and request.message.has_canvas
    update.begin_again = request.claim.streamed_by is not None and streams.cannot_continue(request)
    if request.error is None:
        try:
            update.result, update.work = _result(request, large)
            update.state = "succeeded"
            return update
        except BusloadError as error:
            request.error = detached(error)
    update.state = "expired" if isinstance(request.error, RequestExpired) else "failed"
    update.result = encode_failure(request.id, request.error)
    update.work = work_on(request)
    if request.pinned and update.state == "failed":
        update.pass_to = keys.version_queue(request.model.queue, request.pinned)
    update.unreadable = request.error.message if isinstance(request.error, UnreadableMessage) else None
    return update


def _result(request: Request, large: bool) -> tuple[bytes, Work]:
    assert request.message is not None and request.body is not None
    kind = KINDS[request.model.kind]
    places = range(len(request.items))
    items: list[Json] | Written
    if large and not (kind.streams or kind.unbounded):
        # Its items are much alike in size, so they need not be measured to be written in pieces.
        length = max(1, len(places) * PIECE_BYTES // request.expected_bytes)
        runs = [_run_of_slots(kind, request, places[at : at + length]) for at in places[::length]]
        slots, items = list(chain.from_iterable(runs)), Written.of_runs(runs)
    else:
        slots = items = [_slot(kind, request, index) for index in places]
    first = request.values[0]
    if isinstance(first, ItemError) and all(isinstance(value, ItemError) for value in request.values):
        prefix = f"all {len(slots)} items failed; the first: " if len(slots) > 1 else ""
        raise RequestFailed(prefix + first.message, code=first.code, items=request.values)

    work = work_on(request)
    rest = {
        "fingerprint": request.model.fingerprint,
        "usage": work.usage,
        "timing": work.timing,
        **kind.encode_extras(request.body, slots),
    }
    if retry_of := request.message.headers.get("retry_of"):
        rest["retry_of"] = str(retry_of)
    encoded = encode_success(request.id, items, request.model.name, rest, large=large)
    if not request.message.admitted:
        check_stock_size(len(encoded))
    request.body.check_result_size(len(encoded))
    return encoded, work


def _run_of_slots(kind: AnyKind, request: Request, places: range) -> list[Json]:
    values, items = request.values[places.start : places.stop], request.items[places.start : places.stop]
    has_failures = any(isinstance(value, ItemError) for value in values)
    together = None if has_failures else kind.encode_together(request.body, values, items)
    return together or [_slot(kind, request, index) for index in places]


def _slot(kind: AnyKind, request: Request, index: int) -> Json:
    """What is stored for one item. A value that cannot be stored becomes the item's error."""
    item = request.items[index]
    value = request.values[index]
    if isinstance(item, Item) and not isinstance(value, ItemError):
        answer = value.completion() if isinstance(value, PartialAnswer) else value
        try:
            return kind.encode_item(request.body, answer, item.tokens, item.truncated)
        except ItemError as error:
            value = request.values[index] = detached(error)
    return {"error": mend_all(value.as_dict())}


def _usage(request: Request) -> Usage:
    tokens = 0
    for item, value in zip(request.items, request.values, strict=False):
        if isinstance(item, Item) and not isinstance(value, ItemError):
            tokens += item.tokens
    if request.unanswered:
        tokens = min(tokens, request.spent.tokens)
    return Usage(tokens, 0, tokens, 0)
