"""What one gateway process costs: its CPU for a request, and its Redis connections as callers wait."""

import resource
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

from benchmarks import texts
from benchmarks.checks import WrongAnswer, check_cheap
from benchmarks.endpoint import embeddings, vectors_in
from benchmarks.figures import Table
from benchmarks.load import Round, closed_loop
from benchmarks.machine import cpu_seconds
from benchmarks.ours import FULL_SIZE_VECTORS, start_gateway, wait_for_http
from benchmarks.plan import Plan
from benchmarks.versions import RELEASE, running
from tests.support.processes import Process, Stack
from tests.support.scrapes import Scrape
from tests.support.waiting import free_port

CLIENTS = 64
WAITING = (20, 200, 2000)
# As in busload.producers.gateway.server.
UVICORN_FLAGS = (
    "--ws=none",
    "--log-level=warning",
    "--no-access-log",
    "--no-proxy-headers",
    "--no-server-header",
)

OURS, BARE, TYPED = "busload's gateway", "bare FastAPI route", "FastAPI route with a pydantic body"
RELEASED = f"{RELEASE}'s gateway"


def run(plan: Plan) -> list[Table]:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * max(WAITING), most_files))
    with Stack(plan.folder) as stack, running(RELEASE, plan.folder / RELEASE) as release:
        for each in (stack, release):
            each.cheap(env=FULL_SIZE_VECTORS)
        gateway, url = start_gateway(stack)
        return [_cpu(plan, stack, release, gateway, url), _connections(stack, gateway, url)]


def _cpu(plan: Plan, stack: Stack, release: Stack, gateway: Process, url: str) -> Table:
    stream = texts.numbered()
    ((_, reply),) = closed_loop(embeddings(url, "cheap").connect, iter([next(stream)]), clients=1).answers
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "uvicorn",
        "benchmarks.peers.bare_route:app",
        "--port",
        port,
        *UVICORN_FLAGS,
    ]
    bare = stack.spawn(command, {"BARE_REPLY": reply.decode()})
    wait_for_http(bare, f"http://127.0.0.1:{port}/docs")

    def check_ours(measured: Round[str, bytes]) -> None:
        check_cheap(OURS, vectors_in(measured))

    def check_bare(measured: Round[str, bytes]) -> None:
        if any(answer != reply for _, answer in measured.answers):
            raise WrongAnswer("the bare route's reply is not the gateway's")

    def microseconds(
        server: Process, base_url: str, check: Callable[[Round[str, bytes]], None], seconds: float
    ) -> float:
        before = cpu_seconds(server.pid)
        measured = closed_loop(embeddings(base_url, "cheap").connect, stream, CLIENTS, seconds)
        spent = cpu_seconds(server.pid) - before
        check(measured)
        return 1e6 * spent / len(measured.answers)

    sides = {
        OURS: partial(microseconds, gateway, url, check_ours),
        RELEASED: partial(microseconds, *start_gateway(release), check_ours),
        BARE: partial(microseconds, bare, f"http://127.0.0.1:{port}/bare", check_bare),
        TYPED: partial(microseconds, bare, f"http://127.0.0.1:{port}/typed", check_bare),
    }
    for warm_up in sides.values():
        warm_up(0)
    samples = plan.alternate({name: partial(side, plan.seconds(1.5)) for name, side in sides.items()})
    note = f"{CLIENTS} clients and an engine that costs nothing. Every side returns 384 dimensions in base64."
    table = Table.of("Gateway CPU per request", "µs", samples, note)
    table.compare(OURS, BARE, 2, at_most=True)
    table.compare(RELEASED, OURS, 1.5)
    return table


def _connections(stack: Stack, gateway: Process, url: str) -> Table:
    def held() -> float:
        return Scrape(url.removesuffix("/v1"))("queue_items") or 0

    def while_waiting(callers: int) -> float:
        gated = (f"!gate {callers} caller {number}" for number in range(callers))
        with ThreadPoolExecutor(1) as thread:
            calls = thread.submit(closed_loop, embeddings(url, "cheap").connect, gated, callers)
            try:
                gateway.wait_for(lambda: held() == callers or calls.done())
                sockets = psutil.Process(gateway.pid).net_connections("tcp")
            finally:
                stack.open_gate(str(callers))
        check_cheap(OURS, vectors_in(calls.result()))
        return sum(bool(socket.raddr) and socket.raddr.port == stack.redis.port for socket in sockets)

    samples = {f"{callers:,} waiting callers": [while_waiting(callers)] for callers in WAITING}
    table = Table.of(
        "The gateway's Redis connections", "connections", samples, "Every caller then got its answer."
    )
    table.chart = "none"
    table.compare(table.rows[-1].side, table.rows[0].side, 1, at_most=True)
    return table
