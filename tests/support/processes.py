"""Real processes for tests and benchmarks: Redis, workers and any other busload command."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import redis

from busload.errors import BusloadError
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.survey import survey
from tests.support.waiting import free_port, wait_until

ROOT = Path(__file__).parents[2]
BUSLOAD = [sys.executable, "-m", "busload"]


def as_flags(options):
    """{"max_wait_ms": 5, "no_auth": True} as ["--max-wait-ms", "5", "--no-auth"]. None is left out."""
    flags = []
    for name, value in options.items():
        if value is not None:
            flags += ["--" + name.replace("_", "-")] + ([] if value is True else [str(value)])
    return flags


class Process:
    """A child in a process group of its own, with its output in a file."""

    def __init__(self, command, log_path, env=None, cwd=ROOT):
        self.log_path = log_path
        with log_path.open("ab") as log:
            self.popen = subprocess.Popen(
                [str(part) for part in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **(env or {})},
                cwd=cwd,
                start_new_session=True,
            )
        self.pid = self.popen.pid

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def alive(self):
        return self.popen.poll() is None

    def signal(self, signum):
        self.popen.send_signal(signum)

    def wait(self, timeout=60):
        return self.popen.wait(timeout)

    def stop(self):
        """SIGTERM, and the exit status."""
        self.signal(signal.SIGTERM)
        return self.wait()

    def kill(self):
        if self.alive:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self.wait()

    def wait_for(self, condition, timeout=120):
        """Like `wait_until`, but fails at once, with the log, if the process dies."""

        def met():
            value = condition()
            assert value or self.alive, f"{self.popen.args} exited with {self.popen.returncode}:\n{self.log}"
            return value

        return wait_until(met, timeout, what=self.popen.args)


class RedisServer:
    def __init__(self, folder, *options, fsync="everysec"):
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        assert program, "redis-server is not installed; `make test` installs it"
        folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis("127.0.0.1", self.port, retry=None, protocol=2)
        self._log_path = folder / "redis.log"
        self._command = [program, "--port", self.port, "--bind", "127.0.0.1", "--dir", folder, "--save", ""]
        self._command += ["--appendonly", "yes", "--appendfsync", fsync, *options]
        self.start()

    def start(self):
        self.process = Process(self._command, self._log_path)
        self.process.wait_for(self._answers)

    def kill(self):
        self.process.kill()
        self.client.close()

    def restart(self):
        self.kill()
        self.start()

    def _answers(self):
        try:
            return self.client.ping()
        except (redis.AuthenticationError, redis.ResponseError):
            return True
        except redis.RedisError:
            return False


class Stack:
    """One Redis, and the processes that a test starts against it."""

    def __init__(self, folder, *redis_options, **redis_settings):
        self.folder = folder
        self.redis = RedisServer(folder / "redis", *redis_options, **redis_settings)
        self.url = self.redis.url
        self.processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
        self.redis.kill()

    @property
    def env(self):
        return {"BUSLOAD_REDIS_URL": self.url, "CHEAP_FOLDER": str(self.folder)}

    def spawn(self, command, env=None, cwd=ROOT):
        log_path = self.folder / f"process-{len(self.processes)}.log"
        process = Process(command, log_path, self.env | (env or {}), cwd)
        self.processes.append(process)
        return process

    def start(self, *arguments, env=None, **options):
        """`busload ARGUMENTS` in the background."""
        return self.spawn([*BUSLOAD, *arguments, *as_flags(options)], env)

    def run(self, *arguments, env=None, **run_options):
        """`busload ARGUMENTS` to its end, as a `subprocess.CompletedProcess` with text output."""
        run_options = {"cwd": ROOT, "timeout": 240, **run_options}
        environment = os.environ | self.env | (env or {})
        command = [*BUSLOAD, *map(str, arguments)]
        return subprocess.run(command, env=environment, capture_output=True, text=True, **run_options)

    def worker(self, *arguments, wait=True, env=None, **options):
        """A real worker, as in `stack.worker(embed="sentence-transformers/all-MiniLM-L6-v2")`."""
        process = self.start("worker", *arguments, env=env, **{"metrics_port": 0, **options})
        return self.ready(process) if wait else process

    def cheap(self, kind="embed", name="cheap", *, wait=True, env=None, **options):
        """A worker around an engine of cheap.py; it starts in a second. Options are settings."""
        settings = {**({} if "models" in options else {kind: name}), "metrics_port": 0, **options}
        variables = {f"BUSLOAD_{key.upper()}": str(value) for key, value in settings.items()}
        process = self.spawn([sys.executable, "-m", "tests.support.cheap"], variables | (env or {}))
        return self.ready(process) if wait else process

    def ready(self, process):
        """Wait until a worker drains, and note its Celery `node` name and its `metrics_url`."""

        def entry():
            with suppress(BusloadError):
                workers = self.survey().workers
                return next((w for w in workers if w.pid == process.pid and w.is_ready), None)

        worker = process.wait_for(entry)
        process.node, process.metrics_url = worker.name, f"http://127.0.0.1:{worker.metrics_port}"
        return process

    def survey(self):
        connection = Connection(Address.parse(self.url))
        try:
            return survey(connection)
        finally:
            connection.close()

    def calls(self):
        """The texts of each call that a cheap engine has begun, if it was started with CHEAP_RECORD."""
        from tests.support.cheap import read_calls

        return read_calls(self.folder)

    def loads(self):
        """Likewise each ("load" or "close", source) of a cheap model."""
        from tests.support.cheap import read_calls

        return [tuple(entry) for entry in read_calls(self.folder, "loads.jsonl")]

    def open_gate(self, name):
        """Let the cheap engines go on with the text "!gate NAME"."""
        (self.folder / f"gate-{name}").touch()
