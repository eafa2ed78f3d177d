"""A worker whose Redis is far away must claim far enough ahead to keep its engine busy."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing import get_context
from multiprocessing.synchronize import Event

from benchmarks import texts
from benchmarks.callers import Queue
from benchmarks.checks import check_cheap
from benchmarks.figures import Table
from benchmarks.plan import Plan
from benchmarks.versions import TODAY, Version, both_versions
from tests.support.waiting import free_port

ROUND_TRIP_MS = 20
CALL_MS = 10
BATCH_SIZE = 32
NEAR, FAR = "Redis nearby", f"{ROUND_TRIP_MS} ms to Redis"


def run(plan: Plan) -> list[Table]:
    batches, sides = plan.size(200, 20), {}
    with both_versions(plan.folder) as versions, ExitStack() as links:
        for name, version in versions.items():
            far_url = links.enter_context(_slow_link(version.redis.port))
            sides[f"{name}, {FAR}"] = _side(version, "far", far_url, batches)
        sides[f"{TODAY}, {NEAR}"] = _side(versions[TODAY], "near", versions[TODAY].url, batches)
        samples = plan.alternate(sides)
    note = (
        f"The engine sleeps {CALL_MS} ms a call. One worker drains a backlog of {batches} batches of "
        f"{BATCH_SIZE} one-text requests, and the time includes its first claim and its last results."
    )
    table = Table.of("The time for a batch", "ms", samples, note)
    table.compare(f"{TODAY}, {FAR}", f"{TODAY}, {NEAR}", 1.15, at_most=True)
    return [table]


def _side(version: Version, model: str, worker_url: str, batches: int) -> Callable[[], float]:
    env = {"CHEAP_CALL_MS": str(CALL_MS)}
    worker = version.cheap(name=model, redis_url=worker_url, max_batch_size=BATCH_SIZE, env=env)
    queue, stream = Queue(version.url, model), texts.numbered()

    def milliseconds() -> float:
        measured = version.as_client(queue.drain, [worker.pid], texts.take(stream, batches * BATCH_SIZE))
        check_cheap("busload", measured.answers, dimensions=8)
        return 1000 * measured.seconds / batches

    return milliseconds


@contextmanager
def _slow_link(redis_port: int) -> Iterator[str]:
    """The URL of a relay that holds all data for half the round trip, in each direction."""
    context, port = get_context("spawn"), free_port()
    listening = context.Event()
    relay = context.Process(target=_run_relay, args=(port, redis_port, listening))
    relay.start()
    try:
        listening.wait(60)
        yield f"redis://127.0.0.1:{port}/0"
    finally:
        relay.kill()


def _run_relay(port: int, redis_port: int, listening: Event) -> None:
    async def serve(from_worker: asyncio.StreamReader, to_worker: asyncio.StreamWriter) -> None:
        from_redis, to_redis = await asyncio.open_connection("127.0.0.1", redis_port)
        await asyncio.gather(_carry(from_worker, to_redis), _carry(from_redis, to_worker))

    async def main() -> None:
        server = await asyncio.start_server(serve, "127.0.0.1", port)
        listening.set()
        await server.serve_forever()

    asyncio.run(main())


async def _carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    later = partial(asyncio.get_running_loop().call_later, ROUND_TRIP_MS / 2000)
    while data := await reader.read(2**20):
        later(writer.write, data)
    later(writer.close)
