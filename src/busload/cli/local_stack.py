"""Redis and workers as child processes: for `busload up`, and for a file job that finds no stack."""

import os
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote

from busload.cli import children
from busload.cli.children import Child
from busload.cli.extras import require
from busload.errors import ConfigurationError, RedisUnavailable
from busload.kinds import DEFAULT_MODELS, KINDS
from busload.settings import DEFAULT_GRACE_PERIOD
from busload.store.catalog import edits
from busload.store.catalog.storage import edit_catalog, read_catalog
from busload.store.connection.address import DEFAULT_PORT, DEFAULT_URL, Address
from busload.store.connection.blocking import Connection
from busload.store.status import summarise
from busload.store.survey import survey
from busload.store.workers import Workers, WorkerSurvey
from busload.wire.models import kind_of_queue, name_of_queue, promotion_advice

_NO_REDIS = """no redis-server or valkey-server is installed. Get one (version 7 or later) with any of
    sudo apt-get install redis-server
    brew install redis
    conda install -c conda-forge redis-server
or set BUSLOAD_REDIS_URL to a Redis that is already running"""

# What is ours to decide for each child, and must not reach it from our own environment.
_NOT_INHERITED = {
    f"BUSLOAD_{name.upper()}"
    for name in (*KINDS, "models", "name", "adapter", "prompt", "port", "metrics_port")
}


class LocalStack:
    def __init__(self, url: str) -> None:
        self.url = url
        self.hurry: Callable[[], bool] = lambda: False
        self._connection = Connection(Address.parse(url))
        self._redis: list[Child] = []
        self._services: list[Child] = []
        self._workers: list[Child] = []
        self._checks: dict[Child, Callable[[], bool]] = {}

    def start_redis(self, folder: Path, *options: str) -> None:
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        if program is None:
            raise ConfigurationError(_NO_REDIS)
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        command = [program, "--dir", str(folder), "--logfile", "redis.log", "--save", "", *options]
        command += ["--maxmemory", str(memory // 4), "--maxmemory-policy", "noeviction"]
        self._redis.append(redis := Child(f"Redis (its log is {folder / 'redis.log'})", command))
        self._checks[redis] = self._redis_answers
        while self.starting():
            time.sleep(0.02)

    def start_worker(self, flags: Sequence[tuple[str, str]], **variables: str) -> None:
        """`flags` are names and values, such as ("embed", MODEL). `variables` yield to inherited ones."""
        if any(name in ("embed", "models") for name, _ in flags):
            variables["BUSLOAD_PROMPT"] = os.environ.get("BUSLOAD_PROMPT", "")
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags]
        self._workers.append(worker := self._start("the worker", ["worker", *arguments], variables))
        self._checks[worker] = lambda: self._has_loaded(worker)

    def notes(self) -> Iterator[str]:
        """Why requests would wait though our workers are ready: an earlier run chose other weights."""
        served = {kind_of_queue(each.queue) for worker in self._workers for each in self._listed_by(worker)}
        for model in summarise(survey(self._connection)).models:
            if model.awaits_promotion:
                yield promotion_advice(model.name, model.awaits_promotion)
            elif model.default and model.kind in served and not model.workers:
                yield (
                    f"requests that name no {model.kind} model wait, since the default, {model.name!r}, "
                    "has no worker; start one, or choose another with `busload models default NAME`"
                )

    def unpin(self) -> None:
        for model in read_catalog(self._connection).models.values():
            if model.fingerprint:  # or it has had no room to load yet
                edit_catalog(self._connection, partial(edits.set_pinned, model=model, pinned=False))

    def start_server(self, name: str, port: int, *arguments: str) -> None:
        server = self._start(name, [name, f"--port={port}", *arguments], {})
        self._checks[server] = lambda: is_listening(port)

    def starting(self) -> bool:
        """Whether any child is not ready yet. One that exits before then would only do so again."""
        for child, is_ready in list(self._checks.items()):
            if child.status is not None:
                raise ConfigurationError(f"{child.name} did not start")
            if is_ready():
                del self._checks[child]
        return bool(self._checks)

    def revive(self) -> None:
        for child in (*self._redis, *self._services):
            if child not in self._checks:
                child.revive()

    def supervise(self, done: threading.Event) -> None:
        while not done.wait(0.25):
            self.revive()

    def close(self) -> None:
        self._connection.close()
        try:
            children.stop(self._services, _grace_period() + 10, self.hurry)
        finally:
            children.stop(self._redis, 30)

    def _start(self, name: str, arguments: Sequence[str], variables: dict[str, str]) -> Child:
        inherited = {key: value for key, value in os.environ.items() if key not in _NOT_INHERITED}
        environment = variables | inherited | {"BUSLOAD_REDIS_URL": self.url}
        child = Child(name, [sys.executable, "-P", "-m", "busload", *arguments], environment)
        self._services.append(child)
        return child

    def _redis_answers(self) -> bool:
        with suppress(RedisUnavailable):
            self._connection.ping()
            return True
        return False

    def _has_loaded(self, worker: Child) -> bool:
        """Whether it is ready. It would carry on without a model that fails, but at the start we do not."""
        with suppress(RedisUnavailable):
            models = self._listed_by(worker)
            for model in models:
                if model.state == "failed":
                    raise ConfigurationError(f"{name_of_queue(model.queue)} did not start: {model.engine}")
            return any(model.is_ready for model in models)
        return False

    def _listed_by(self, worker: Child) -> list[WorkerSurvey]:
        workers = Workers.read(self._connection)
        live = (each for queue in workers.by_queue for each in workers.live(queue))
        return [each for each in live if (each.pid, each.host) == (worker.pid, socket.gethostname())]


def require_for_worker(extra: str, flags: Sequence[tuple[str, str]]) -> None:
    """Tasks run without torch."""
    has_model = any(name in DEFAULT_MODELS for name, _ in flags)
    require(extra, *(["torch", "sentence_transformers"] if has_model else []), "prometheus_client")


def _grace_period() -> float:
    with suppress(KeyError, ValueError):  # a worker says what is wrong with a bad value
        return float(os.environ["BUSLOAD_GRACE_PERIOD"])
    return DEFAULT_GRACE_PERIOD


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def stack_for_job(kind: str, model: str | None, redis_url: str | None) -> Iterator[str]:
    """The URL of the stack that is there, or of a private one that lasts as long as the job."""
    if redis_url or is_listening(DEFAULT_PORT):
        yield redis_url or DEFAULT_URL
        return
    source = model or DEFAULT_MODELS[kind]
    print(f"No stack is running, so this job starts its own, with {source}.", file=sys.stderr, flush=True)
    with private_stack([(kind, source), ("name", source)]) as url:
        yield url


@contextmanager
def private_stack(flags: Sequence[tuple[str, str]]) -> Iterator[str]:
    """A quiet stack on a Unix socket. It keeps nothing, and no other program will come across it."""
    require_for_worker("worker", flags)
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="busload-")))
        stack = LocalStack(f"unix://{quote(str(folder / 'redis.sock'))}")
        cleanup.callback(stack.close)
        stack.start_redis(folder, "--port", "0", "--unixsocket", "redis.sock")
        quiet = {"BUSLOAD_LOG_LEVEL": "error", "BUSLOAD_EVENTS": "off", "BUSLOAD_GRACE_PERIOD": "0"}
        stack.start_worker(flags, BUSLOAD_METRICS_PORT="0", **quiet)
        while stack.starting():
            time.sleep(0.1)
        stack.unpin()  # nobody could promote a worker that comes back with other weights
        done = threading.Event()
        supervisor = threading.Thread(target=stack.supervise, args=(done,), name="supervisor", daemon=True)
        supervisor.start()
        cleanup.callback(supervisor.join)
        cleanup.callback(done.set)
        yield stack.url
