"""Redis runs its commands on one thread, so it is the limit once requests take all of that thread's time."""

from collections.abc import Callable

from benchmarks import texts
from benchmarks.callers import Queue
from benchmarks.checks import Vector, check_cheap
from benchmarks.endpoint import embeddings, vectors_in
from benchmarks.figures import Table
from benchmarks.load import closed_loop
from benchmarks.ours import FULL_SIZE_VECTORS, redis_busy_seconds, start_gateway
from benchmarks.plan import Plan
from benchmarks.versions import RELEASE, TODAY, Version, both_versions

CLIENTS = 256


class Side:
    def __init__(self, version: Version, seconds: float) -> None:
        self._version, self._seconds = version, seconds
        worker = version.cheap(env=FULL_SIZE_VECTORS, wait=False)
        self._gateway = embeddings(start_gateway(version)[1], "cheap").connect
        self._texts = texts.numbered()
        version.ready(worker)

    def gateway_calls(self) -> float:
        return self._limit(
            lambda: vectors_in(closed_loop(self._gateway, self._texts, CLIENTS, self._seconds))
        )

    def kept_requests(self) -> float:
        load, prefix = Queue(self._version.url, "cheap").saturate, next(self._texts)
        return self._limit(lambda: self._version.as_client(load, prefix, CLIENTS, self._seconds).answers)

    def _limit(self, load: Callable[[], list[tuple[str, Vector]]]) -> float:
        before, answers = redis_busy_seconds(self._version), load()
        spent = redis_busy_seconds(self._version) - before
        check_cheap("busload", answers)
        return len(answers) / spent


def run(plan: Plan) -> list[Table]:
    note = (
        "Requests answered for each CPU second of Redis's main thread: a projection, since on few cores the "
        f"producers fill up first. One text and 384 dimensions a request, {CLIENTS} callers, "
        "AOF on, and no monitor of events."
    )
    with both_versions(plan.folder) as versions:
        sides = {name: Side(version, plan.seconds(2)) for name, version in versions.items()}
        calls = plan.alternate({name: side.gateway_calls for name, side in sides.items()})
        kept = plan.alternate({name: side.kept_requests for name, side in sides.items()})
    of_calls = Table.of("The limit of one Redis, for a gateway's calls", "requests/s", calls, note)
    of_calls.compare(TODAY, RELEASE, 2.5)
    of_kept = Table.of("The limit of one Redis, for the Python client's kept requests", "requests/s", kept)
    of_kept.compare(TODAY, RELEASE, 2)
    return [of_calls, of_kept]
