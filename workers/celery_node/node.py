"""The worker as Celery sees it. All that we take from Celery's worker internals is here.

tests/workers/celery_node holds it to the installed Celery.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from celery import Celery, bootsteps, signals
from celery.utils.functional import maybe_list
from celery.worker import control, state
from kombu import Exchange, Queue

from busload.errors import BusloadError
from busload.store.claims import Verdict
from busload.store.keys import PRIVATE_QUEUE
from busload.wire.models import task_of_queue
from busload.workers.runtime.observer import Observer
from busload.workers.runtime.request import Request

# These act on Celery's own consumer and pool, which serve no request. `add_consumer` would do harm as well:
# Celery would take that queue's messages and discard them as unknown tasks.
_REFUSED_COMMANDS = (
    "add_consumer",
    "cancel_consumer",
    "pool_grow",
    "pool_shrink",
    "pool_restart",
    "autoscale",
    "rate_limit",
    "time_limit",
    "revoke_by_stamped_headers",
)
_REFUSAL = "a busload worker serves the models that it lists; edit its models file, or start or stop workers"


class Drainer(Protocol):
    """What the node needs of the rest of the worker."""

    def start(self) -> None: ...
    def stop(self) -> None: ...
    def held(self) -> Sequence[Request]: ...
    def states(self) -> Mapping[str, str]: ...  # of its models, by queue
    def revoke(self, request_ids: Sequence[str]) -> None: ...


@dataclass(eq=False)
class _Running:
    """Stands for a request among Celery's active ones. After a reconnect, Celery sets attributes on those."""

    id: str


class Node(Observer):
    def __init__(self, app: Celery, name: str, drainer: Drainer) -> None:
        self._app, self._name, self._drainer = app, name, drainer
        self._processed = Counter[str]()  # by queue
        self._running: list[_Running] = []  # Celery's own references are weak
        self._listening = threading.Event()

    def run(self) -> None:
        """Be a Celery worker until closed. Its bootstep starts the draining, before it connects."""
        self._app.set_current()
        drainer = self._drainer

        class DrainStep(bootsteps.StartStopStep):  # type: ignore[misc]
            def start(self, worker: Any) -> None:
                drainer.start()

            def stop(self, worker: Any) -> None:
                drainer.stop()

        self._app.steps["worker"].add(DrainStep)
        self._replace_commands()
        signals.heartbeat_sent.connect(self._publish_counts, weak=False)
        controller = self._app.WorkController(
            hostname=self._name,
            queues=[PRIVATE_QUEUE],
            pool_cls="solo",
            concurrency=1,
            without_gossip=True,
            without_mingle=True,
            ready_callback=lambda consumer: self._listening.set(),
        )
        controller.start()
        if controller.exitcode:  # Celery has logged why, and would let the worker exit with 0
            raise RuntimeError("Celery's worker crashed")

    def wait_until_listening(self, timeout: float) -> None:
        self._listening.wait(timeout)

    def settled(self, outcomes: Sequence[tuple[Request, Verdict]]) -> None:
        self._processed.update(
            each.model.queue for each, verdict in outcomes if verdict not in ("queued", "lost")
        )

    def close(self) -> None:
        state.should_stop = 0

    def _replace_commands(self) -> None:
        stock_stats = control.Panel.data["stats"]

        def stats(panel: Any, **_: Any) -> Any:
            self._publish_counts()
            return stock_stats(panel) | {"models": self._drainer.states()}

        commands: dict[str, Callable[..., Any]] = {
            "active_queues": self._active_queues,
            "active": lambda _, **options: self._list(started=True),
            "reserved": lambda _, **options: self._list(started=False),
            "registered": lambda _, **options: sorted(set(map(task_of_queue, self._drainer.states()))),
            "query_task": self._query,
            "stats": stats,
            # Celery's own would write REVOKED over the request's state, and stop nothing.
            "revoke": self._revoke,
            "terminate": self._revoke,
            "shutdown": self._shutdown,
        }
        refusals = dict.fromkeys(_REFUSED_COMMANDS, lambda _, **options: {"error": _REFUSAL})
        control.Panel.data.update(commands | refusals)

    def _active_queues(self, panel: Any, **_: Any) -> list[dict[str, Any]]:
        names = self._drainer.states()
        return [dict(Queue(name, Exchange(name), name).as_dict(recurse=True)) for name in names]

    def _list(self, *, started: bool) -> list[dict[str, Any]]:
        return [
            self._info(request)
            for request in self._drainer.held()
            if (request.spent.started is not None) == started
        ]

    def _query(self, panel: Any, ids: Any, **_: Any) -> dict[str, Any]:
        wanted = [request for request in self._drainer.held() if request.id in maybe_list(ids)]
        return {r.id: ("reserved" if r.spent.started is None else "active", self._info(r)) for r in wanted}

    def _revoke(self, panel: Any, task_id: Any, **_: Any) -> dict[str, str]:
        request_ids = [str(request_id) for request_id in maybe_list(task_id) or ()]
        try:
            self._drainer.revoke(request_ids)
        except BusloadError as error:
            return {"error": error.message}
        return {"ok": f"{len(request_ids)} request(s) cancelled, unless final already"}

    def _shutdown(self, panel: Any, **_: Any) -> dict[str, str]:
        """As SIGTERM does. The node goes on answering until the running requests are done."""
        self._drainer.stop()
        return {"ok": "stopping"}

    def _publish_counts(self, **_: Any) -> None:
        """Heartbeats and `stats` read these. Setting them just before keeps them off the hot path."""
        self._running = [_Running(r.id) for r in self._drainer.held() if r.spent.started is not None]
        state.active_requests.clear()
        state.active_requests.update(self._running)
        state.total_count.clear()
        for queue in {*self._drainer.states(), *list(self._processed)}:
            state.total_count[task_of_queue(queue)] += self._processed[queue]
        state.all_total_count[0] = sum(state.total_count.values())

    def _info(self, request: Request) -> dict[str, Any]:
        return {
            "id": request.id,
            "name": task_of_queue(request.model.queue),
            "type": task_of_queue(request.model.queue),
            "args": [],
            "kwargs": {},
            "hostname": self._name,
            "time_start": request.spent.started and time.time() - (time.monotonic() - request.spent.started),
            "acknowledged": False,
            "delivery_info": {"exchange": "", "routing_key": request.model.queue},
            "worker_pid": None,
        }
