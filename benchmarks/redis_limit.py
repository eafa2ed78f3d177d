"""Redis runs its commands on one thread, so it is the limit once requests take all of that thread's time."""

from collections.abc import Callable

from benchmarks import texts
from benchmarks.checks import Vector, check_cheap
from benchmarks.endpoint import embeddings, vectors_in
from benchmarks.figures import Table
from benchmarks.load import closed_loop
from benchmarks.ours import FULL_SIZE_VECTORS, Queue, start_gateway
from benchmarks.plan import Plan
from tests.support.processes import Stack

CLIENTS = 256


def run(plan: Plan) -> list[Table]:
    stream, seconds = texts.numbered(), plan.seconds(2)
    with Stack(plan.folder) as stack:
        stack.cheap(env=FULL_SIZE_VECTORS)
        _, url = start_gateway(stack)

        def busy_seconds() -> float:
            cpu = stack.redis.client.info("cpu")
            return float(cpu["used_cpu_user_main_thread"] + cpu["used_cpu_sys_main_thread"])

        def limit(load: Callable[[], list[tuple[str, Vector]]]) -> float:
            before, answers = busy_seconds(), load()
            spent = busy_seconds() - before
            check_cheap("busload", answers)
            return len(answers) / spent

        gateway, client = embeddings(url, "cheap").connect, Queue(stack.url, "cheap").embed
        samples = plan.alternate(
            {
                "through the gateway": lambda: limit(
                    lambda: vectors_in(closed_loop(gateway, stream, CLIENTS, seconds))
                ),
                "from the Python client": lambda: limit(
                    lambda: closed_loop(client, stream, CLIENTS, seconds).answers
                ),
            }
        )
    note = (
        "Requests answered for each CPU second of Redis's main thread: a projection, since on few cores the "
        f"producers fill up first. One text and 384 dimensions a request, {CLIENTS} callers, "
        "AOF and events on."
    )
    return [Table.of("The limit of one Redis", "requests/s", samples, note)]
