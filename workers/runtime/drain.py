"""The drain loop: settle what is done, claim what there is room for. The engines run beside it."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable

from busload.errors import RequestExpired
from busload.store.claims import Notice, Update, Verdict
from busload.workers.runtime.claim_policy import Order
from busload.workers.runtime.feeds import Feed
from busload.workers.runtime.loaded import LoadedModel, Shared
from busload.workers.runtime.quarantine import Quarantine
from busload.workers.runtime.replies import Replies, work_on
from busload.workers.runtime.request import Request

_RECONCILE_SECONDS = 1.0
_RETRY_SECONDS = 0.1
# How long past its time a stopping worker goes on storing the results that it has.
_FLUSH_SECONDS = 2.0


class Drain:
    """The one thread that claims, settles and streams, for every loaded model. Nothing slow may run on it."""

    def __init__(self, shared: Shared, send_callbacks: Callable[[], None]) -> None:
        self.shared = shared
        self.models: list[LoadedModel] = []
        self.held: dict[str, Request] = {}
        self.last_pass = time.monotonic()
        self.quarantine = Quarantine()
        self._lease, self._progress, self._wake = shared.lease, shared.progress, shared.wake
        self._send_callbacks = send_callbacks
        self._replies = Replies(shared.progress, shared.encoding)
        self._arrivals = deque[LoadedModel]()
        self._by_queue: dict[str, LoadedModel] = {}
        self._blamed: list[str] = []  # to be handed back with the blame for an outage or a broken engine
        self._cut_short: list[Update] = []  # what cancelled and expired requests had used
        self._with_deadline: set[Request] = set()
        self._notices = deque[Notice]()
        self._next_reconcile = 0.0
        self._stop_by = math.inf
        self._hands_back = True

    def run(self) -> None:
        while True:
            self._wake.clear()
            now = self.last_pass = time.monotonic()
            stopping = self._stop_by < math.inf
            while self._arrivals:
                self._set_models([*self.models, self._arrivals.popleft()])
            self._heed_notices(now)
            self._expire(now)
            with self._progress.attempt("settle or claim"):
                self._settle()
                if self._hands_back:
                    self._wind_down(stopping)
                self._reconcile(now)
                if not stopping:
                    self._claim(now)
                    self._run_a_suspect()
            if self._progress.failing("settle or claim"):
                # A claim whose reply was lost leaves requests under our lease that we know nothing of.
                self._next_reconcile = 0.0
                time.sleep(_RETRY_SECONDS)
            if stopping and self._may_stop(now):
                return
            if not stopping:
                for model in self.models:
                    self._start_prepared(model)
                self._release_those_that_left()
            if not (self._replies.ready or self._cut_short):
                self._wake.wait(self._idle_seconds())

    def add(self, model: LoadedModel) -> None:
        """From any thread: serve it until it leaves."""
        self._arrivals.append(model)
        self._wake.set()

    def notice(self, notice: Notice) -> None:
        """From any thread."""
        self._notices.append(notice)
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
        unsettled = self._replies.pending or self._cut_short
        storing = unsettled and not self._progress.failing("settle or claim")
        return not (self.held or storing) or now >= self._stop_by + (_FLUSH_SECONDS if storing else 0)

    def _set_models(self, models: list[LoadedModel]) -> None:
        self.models = models
        self._by_queue = {queue: model for model in models for queue in model.feeds.by_queue}

    def _wind_down(self, stopping: bool) -> None:
        for model in self.models:
            if model.is_leaving:
                requests = model.to_hand_back()
                self._blamed += [request.id for request in requests if model.blames_requests]
                self._hand_back(requests)
        if stopping:
            self._hand_back([request for request in self.held.values() if request.spent.started is None])

    def _release_those_that_left(self) -> None:
        for model in self.models:
            if model.is_leaving and not model.held and model.preparer.is_idle:
                self._set_models([other for other in self.models if other is not model])
                model.release()

    def _wanted(self, model: LoadedModel, now: float) -> tuple[Feed, Order] | None:
        if model.is_leaving or model.outage or not model.feeds.may_have_work(now):
            return None
        room = self._replies.room(model.preparer.room(model.runner.room()))
        return model.feeds.next_order(room, self.quarantine.open_lanes(now), model.held.values(), now)

    def _claim(self, now: float) -> None:
        """Up to one claim for each queue, so that requests which came together share their first step."""
        for model in self.models:
            for _ in model.feeds.by_queue:
                if not (wanted := self._wanted(model, now)):
                    break
                began = time.monotonic()
                requests = model.feeds.claim(*wanted, now, bool(self.held), names=len(self._by_queue) // 2)
                model.runner.note_round_trip(time.monotonic() - began)
                self._take_in(model, requests, now)

    def _take_in(self, model: LoadedModel, requests: list[Request], now: float) -> None:
        # Our lease lapsed, and a request came round again: the old claim on it is dead.
        self._let_go((self.held[request.id], "lost") for request in requests if request.id in self.held)
        for request in requests:
            self.held[request.id] = model.held[request.id] = request
            if request.claim.is_suspect:
                self.quarantine.add(request, now)
            else:
                model.preparer.add(request)

    def _run_a_suspect(self) -> None:
        """Redis hears of it first, so that a death counts against this one alone."""
        if not (suspect := self.quarantine.next_to_run(len(self.held))):
            return
        if (model := self._model_of(suspect)).outage:  # it must not hold up the other models
            self._hand_back([suspect])
            return
        [verdict] = self._lease.settle([Update(suspect.claim, alone=True)])
        if verdict == "running":
            self.quarantine.note_running()
            model.preparer.add(suspect)
        else:
            self._let_go([(suspect, verdict)])

    def _start_prepared(self, model: LoadedModel) -> None:
        if not (collected := model.preparer.collect()):
            return
        self._hand_back([request for request in collected if request.phase == "lost"])
        requests = [request for request in collected if request.phase != "lost"]
        for request in requests:
            request.phase = "prepared"
            if request.message and not request.message.admitted:
                model.feeds.note_stock_message(request.adapter, self.last_pass)
        self._with_deadline.update(request for request in requests if request.claim.deadline < math.inf)
        self._replies.add(request for request in requests if request.done)
        model.observer.claimed(requests)
        self._expire(time.monotonic())
        model.runner.add([request for request in requests if not request.done])

    def _settle(self) -> None:
        for model in self.models:
            self._replies.add(model.runner.collect())
        updates = self._replies.collect()
        if not (updates or self._cut_short):
            return
        verdicts = self._lease.settle([*updates.values(), *self._cut_short])
        self._cut_short.clear()
        self._replies.note_settled(updates)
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
            topic, queue, text = self._notices.popleft()
            if queue in self._by_queue:
                self._by_queue[queue].feeds.noticed(queue, text, now, busy=bool(self.held))
            elif topic == "ended" and text in self.held:
                self._next_reconcile = 0.0

    def _expire(self, now: float) -> None:
        for request in [request for request in self._with_deadline if request.claim.deadline <= now]:
            self._with_deadline.discard(request)
            self._model_of(request).runner.drop(request)
            request.error, request.eta = RequestExpired("the request was not done by its deadline"), None
            self._replies.add([request])

    def _hand_back(self, requests: list[Request]) -> None:
        """The next reconcile puts them back in line, since they are no longer in hand."""
        if requests:
            self._blamed += [request.id for request in requests if request.outage and request.outage.suspect]
            self._let_go((request, "queued") for request in requests)
            self._next_reconcile = 0.0

    def _let_go(self, outcomes: Iterable[tuple[Request, Verdict]]) -> None:
        observed = defaultdict(list)
        for request, verdict in list(outcomes):
            model = self._model_of(request)
            request.dropped = True
            del self.held[request.id], model.held[request.id]
            self._with_deadline.discard(request)
            self._replies.drop(request)
            model.runner.drop(request)
            if verdict in ("cancelled", "expired") and request.spent.started is not None:
                self._cut_short.append(Update(request.claim, work=work_on(request)))
            if request.claim.is_suspect:
                self.quarantine.drop(request, self.last_pass)
            if request.phase == "prepared":
                observed[model].append((request, verdict))
        for model, own in observed.items():
            model.observer.settled(own)

    def _model_of(self, request: Request) -> LoadedModel:
        return self._by_queue[request.model.queue]

    def _idle_seconds(self) -> float:
        now, moments = time.monotonic(), [self._stop_by]
        for model in self.models:
            if self._stop_by == math.inf and (model.preparer.has_small or self._wanted(model, now)):
                return 0.0
            moments += model.runner.due, *model.feeds.polls()
        deadlines = [request.claim.deadline for request in self._with_deadline]
        ahead = [at for at in moments if at > self.last_pass]
        return max(0.0, min([self._next_reconcile, *ahead, *deadlines]) - now)
