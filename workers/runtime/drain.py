"""The drain loop: settle what is done, claim what there is room for. The engine runs beside it."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping

from busload.errors import RequestExpired
from busload.store.claims import Fetched, Update, Verdict
from busload.store.leases import Lease
from busload.wire.models import ModelInfo
from busload.workers.runtime.claim_policy import Order
from busload.workers.runtime.feeds import Feed, Feeds
from busload.workers.runtime.intake import Intake
from busload.workers.runtime.observer import Observer
from busload.workers.runtime.preparer import Preparer
from busload.workers.runtime.progress import Progress
from busload.workers.runtime.quarantine import Quarantine
from busload.workers.runtime.replies import Replies, work_on
from busload.workers.runtime.request import Request
from busload.workers.runtime.runners.base import Runner

_RECONCILE_SECONDS = 1.0
_RETRY_SECONDS = 0.1
# How long past its time a stopping worker goes on storing the results that it has.
_FLUSH_SECONDS = 2.0


class Drain:
    """The one thread that claims, settles and streams. Nothing slow may run on it.

    Its models and intakes are by adapter, with "" for the model itself.
    """

    def __init__(
        self,
        models: Mapping[str, ModelInfo],
        lease: Lease,
        intakes: Mapping[str, Intake],
        runner: Runner,
        observer: Observer,
        progress: Progress,
        wake: threading.Event,
        send_callbacks: Callable[[], None],
        outage: Callable[[], str | None],
    ) -> None:
        self.held: dict[str, Request] = {}
        self.last_pass = time.monotonic()
        self.preparer = Preparer(self._prepare, progress, wake.set)
        self.replies = Replies(models, progress, wake.set)
        self.feeds = Feeds(models, lease, self._saturated_tenants)
        self._models, self._lease, self._progress = models, lease, progress
        self._intakes, self._runner = intakes, runner
        self._observer, self._wake, self._send_callbacks = observer, wake, send_callbacks
        self._outage = outage
        self._quarantine = Quarantine()
        self._blamed: list[str] = []  # to be handed back with the blame for an outage
        self._cut_short: list[Update] = []  # what cancelled and expired requests had used
        self._with_deadline: set[Request] = set()
        self._notices: deque[tuple[str | None, str]] = deque()
        self._next_reconcile = 0.0
        self._stop_by = math.inf
        self._hands_back = True

    def run(self) -> None:
        while True:
            self._wake.clear()
            now = self.last_pass = time.monotonic()
            stopping = self._stop_by < math.inf
            self._heed_notices(now)
            self._expire(now)
            with self._progress.attempt("settle or claim"):
                self._settle()
                if stopping and self._hands_back:
                    self._hand_back(
                        [request for request in self.held.values() if request.spent.started is None]
                    )
                self._reconcile(now)
                if not stopping:
                    self._claim(now)
                    self._run_a_suspect()
            if self._progress.failing("settle or claim"):
                # A claim whose reply was lost leaves requests under our lease that we know nothing of.
                self._next_reconcile = 0.0
                time.sleep(_RETRY_SECONDS)
            if not stopping:
                self._start_prepared()
            elif self._may_stop(now):
                return
            if not (self.replies.ready or self._cut_short):
                self._wake.wait(self._idle_seconds())

    def notice(self, queue: str | None, subject: str) -> None:
        """From any thread: one of `Lease.notices`."""
        self._notices.append((queue, subject))
        self._wake.set()

    def stop(self, grace: float) -> None:
        """From any thread: claim no more, and give running requests `grace` seconds to finish."""
        self._stop_by = min(self._stop_by, time.monotonic() + grace)
        self._wake.set()

    def halt(self) -> None:
        """From any thread: store what is done and stop. The rest stays in hand, since it may be to blame."""
        self._hands_back = False
        self.stop(0)

    def _may_stop(self, now: float) -> bool:
        unsettled = self.replies.pending or self._cut_short
        storing = unsettled and not self._progress.failing("settle or claim")
        return not (self.held or storing) or now >= self._stop_by + (_FLUSH_SECONDS if storing else 0)

    def _prepare(self, request: Request, fetched: Fetched) -> None:
        self._intakes[request.adapter].prepare(request, fetched)

    def _wanted(self, now: float) -> tuple[Feed, Order] | None:
        if self._outage() or not self.feeds.may_have_work(now):
            return None
        room = self.replies.room(self.preparer.room(self._runner.room()))
        return self.feeds.next_order(room, self._quarantine.open_lanes(now), self.held.values(), now)

    def _saturated_tenants(self, lane: int) -> set[str]:
        return self._runner.saturated_tenants(lane) | self.preparer.tenants(lane)

    def _claim(self, now: float) -> None:
        """Up to one claim for each queue, so that requests which came together share their first step."""
        for _ in self.feeds.by_queue:
            if not (wanted := self._wanted(now)):
                return
            began = time.monotonic()
            requests = self.feeds.claim(*wanted, now, busy=bool(self.held))
            self._runner.note_round_trip(time.monotonic() - began)
            # Our lease lapsed, and a request came round again: the old claim on it is dead.
            self._let_go((self.held[request.id], "lost") for request in requests if request.id in self.held)
            for request in requests:
                self.held[request.id] = request
                if request.claim.is_suspect:
                    self._quarantine.add(request, now)
                else:
                    self.preparer.add(request)

    def _run_a_suspect(self) -> None:
        """Redis hears of it first, so that a death counts against this one alone."""
        if self._outage() or not (suspect := self._quarantine.next_to_run(len(self.held))):
            return
        [verdict] = self._lease.settle([Update(suspect.claim, alone=True)])
        if verdict == "running":
            self._quarantine.note_running()
            self.preparer.add(suspect)
        else:
            self._let_go([(suspect, verdict)])

    def _start_prepared(self) -> None:
        if not (collected := self.preparer.collect()):
            return
        self._hand_back([request for request in collected if request.phase == "lost"])
        requests = [request for request in collected if request.phase != "lost"]
        for request in requests:
            request.phase = "prepared"
            if request.message and not request.message.admitted:
                self.feeds.note_stock_message(request.adapter, self.last_pass)
        self._with_deadline.update(request for request in requests if request.claim.deadline < math.inf)
        self.replies.add(request for request in requests if request.done)
        self._observer.claimed(requests)
        self._expire(time.monotonic())
        self._runner.add([request for request in requests if not request.done])

    def _settle(self) -> None:
        self.replies.add(self._runner.collect())
        updates = self.replies.collect()
        if not (updates or self._cut_short):
            return
        verdicts = self._lease.settle([*updates.values(), *self._cut_short])
        self._cut_short.clear()
        self.replies.note_settled(updates)
        ended = [outcome for outcome in zip(updates, verdicts, strict=False) if outcome[1] != "running"]
        self._let_go(ended)
        self._hand_back([request for request in updates if request.outage and not request.dropped])
        if any(updates[request].callbacks for request, _ in ended):
            self._send_callbacks()

    def _reconcile(self, now: float) -> None:
        """Notices and replies can be lost, so every so often compare our hand with the lease."""
        if now >= self._next_reconcile:
            gone = self._lease.reconcile([each.claim for each in self.held.values()], blamed=self._blamed)
            self._let_go((self.held[request_id], verdict) for request_id, verdict in gone.items())
            self._blamed.clear()
            self._next_reconcile = now + _RECONCILE_SECONDS

    def _heed_notices(self, now: float) -> None:
        while self._notices:
            queue, subject = self._notices.popleft()
            if queue:
                self.feeds.noticed(queue, subject, now, busy=bool(self.held))
            elif subject in self.held:
                self._next_reconcile = 0.0

    def _expire(self, now: float) -> None:
        for request in [request for request in self._with_deadline if request.claim.deadline <= now]:
            self._with_deadline.discard(request)
            self._runner.drop(request)
            request.error, request.eta = RequestExpired("the request was not done by its deadline"), None
            self.replies.add([request])

    def _hand_back(self, requests: list[Request]) -> None:
        """The next reconcile puts them back in line, since they are no longer in hand."""
        if requests:
            self._blamed += [request.id for request in requests if request.outage and request.outage.suspect]
            self._let_go((request, "queued") for request in requests)
            self._next_reconcile = 0.0

    def _let_go(self, outcomes: Iterable[tuple[Request, Verdict]]) -> None:
        if not (listed := list(outcomes)):
            return
        for request, verdict in listed:
            request.dropped = True
            del self.held[request.id]
            self._with_deadline.discard(request)
            self.replies.drop(request)
            self._runner.drop(request)
            if verdict in ("cancelled", "expired") and request.spent.started is not None:
                work = work_on(request, self._models[request.adapter])
                self._cut_short.append(Update(request.claim, work=work))
            if request.claim.is_suspect:
                self._quarantine.drop(request, self.last_pass)
        self._observer.settled([outcome for outcome in listed if outcome[0].phase == "prepared"])

    def _idle_seconds(self) -> float:
        now = time.monotonic()
        if self._stop_by == math.inf and (self.preparer.has_small or self._wanted(now)):
            return 0.0
        deadlines = [request.claim.deadline for request in self._with_deadline]
        ahead = [at for at in (*self.feeds.polls(), self._runner.due, self._stop_by) if at > self.last_pass]
        return max(0.0, min([self._next_reconcile, *ahead, *deadlines]) - now)
