"""`busload up`, `worker` and `models`, as an operator uses them."""

import json
import re
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

import busload
from busload.cli.local_stack import LocalStack, is_listening
from busload.store.connection.address import DEFAULT_PORT
from tests.support.processes import BUSLOAD, Process, as_flags
from tests.support.waiting import free_port, wait_until

TASK = "tests.support.service:odd_jobs"


def refusal(done):
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr.splitlines()[-1]


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_help_imports_nothing_heavy():
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", *BUSLOAD[1:], "--help"], capture_output=True, text=True
    )
    assert "worker" in shown.stdout
    imported = {line.split("|")[-1].strip() for line in shown.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "redis", "celery", "pydantic"}


def busload_with_default_port(port):
    """`up` starts its Redis on the default port, which a developer's own stack may hold: move the default."""
    script = "from busload.store.connection import address as a\n"
    script += f"a.DEFAULT_PORT, a.DEFAULT_URL = {port}, 'redis://127.0.0.1:{port}/0'\n"
    return [sys.executable, "-c", script + "from busload.cli import main; main()"]


@pytest.mark.parametrize(
    ("url", "suggests_up"),
    [("", True), ("redis://localhost:{}", True), ("redis://:word@127.0.0.1:{}/0", False)],
)
def test_a_redis_that_is_down_suggests_up_if_that_would_start_it(url, suggests_up):
    port = free_port()
    command = [*busload_with_default_port(port), "status", f"--redis-url={url.format(port)}"]
    complaint = refusal(subprocess.run(command, capture_output=True, text=True))
    assert ("`busload up`" in complaint) == suggests_up


@pytest.mark.slow
def test_up_starts_redis_for_another_spelling_of_the_default_url(tmp_path):
    port = free_port()
    flags = as_flags({"task": TASK, "port": free_port(), "flower_port": free_port(), "data_dir": tmp_path})
    url = {"BUSLOAD_REDIS_URL": f"redis://localhost:{port}"}
    up = Process([*busload_with_default_port(port), "up", *flags], tmp_path / "up.log", url)
    try:
        up.wait_for(lambda: "busload is ready" in up.log)
        assert up.stop() == 0
    finally:
        up.kill()


def test_up_starts_everything_restarts_what_dies_and_leaves_nothing_behind(tmp_path):
    port, gateway, flower = free_port(), free_port(), free_port()
    url = f"redis://127.0.0.1:{port}/0"
    flags = as_flags(
        {"task": TASK, "workers": 2, "port": gateway, "flower_port": flower, "data_dir": tmp_path}
    )
    up = Process([*busload_with_default_port(port), "up", *flags], tmp_path / "up.log")
    try:
        up.wait_for(lambda: "busload is ready" in up.log)
        assert httpx.get(f"http://127.0.0.1:{gateway}/ready", timeout=30).status_code == 200
        assert httpx.get(f"http://127.0.0.1:{flower}/healthcheck", timeout=30).status_code == 200
        first = psutil.Process(up.pid).children()
        assert len(first) == 5
        for child in first:
            if "redis" in child.name() or "worker" in child.cmdline():
                child.kill()
        up.wait_for(lambda: is_listening(port) and up.log.count("is ready: odd_jobs") == 4)
        with busload.Client(url) as client:
            assert client.submit("odd_jobs", 7).result(60).output == 7

        children = psutil.Process(up.pid).children(recursive=True)
        up.signal(signal.SIGINT)
        assert up.wait() == 0
        assert all(map(gone, children))
        assert "Traceback" not in up.log
    finally:
        up.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a child that its parent has died")
def test_up_uses_a_given_redis_and_its_children_die_with_it(stack, tmp_path):
    up = stack.start("up", task=TASK, port=free_port(), flower_port=free_port(), data_dir=tmp_path)
    up.wait_for(lambda: "busload is ready" in up.log)
    children = psutil.Process(up.pid).children()
    assert len(children) == 3
    up.signal(signal.SIGKILL)
    wait_until(lambda: all(map(gone, children)))


@pytest.mark.slow
def test_up_stops_at_a_model_that_fails_though_its_worker_would_go_on(stack, tmp_path):
    flags = as_flags({"port": free_port(), "flower_port": free_port(), "data_dir": tmp_path})
    done = stack.run("up", "--task", "tests.support.service:unready", "--task", TASK, *flags)
    assert done.returncode == 1
    assert re.search("^busload: unready did not start: .*ZeroDivisionError", done.stderr, re.MULTILINE)


def test_up_stops_at_a_worker_that_cannot_start_or_a_port_in_use(stack, tmp_path):
    flags = as_flags({"task": "nowhere:f", "flower_port": free_port(), "data_dir": tmp_path})
    assert "did not start" in refusal(stack.run("up", *flags, "--port", free_port()))
    assert "pass another --port" in refusal(stack.run("up", *flags, "--port", stack.redis.port))


def test_without_a_redis_server_it_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(busload.ConfigurationError, match="apt-get install redis-server"):
        LocalStack(f"redis://127.0.0.1:{DEFAULT_PORT}").start_redis(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "env", "words"),
    [
        ([], {}, "name what to serve, with --embed"),
        (["--embed", "a", "--rerank", "b", "--name", "c"], {}, "--name goes with one model"),
        (["--models", "nowhere.toml"], {}, "cannot read the models file nowhere.toml"),
        (["--embed", "a", "--max-batch-size", "0"], {}, "--max-batch-size: Input should be greater"),
        ([], {"BUSLOAD_EMBED": "a", "BUSLOAD_LEASE": "soon"}, "--lease: Input should be a valid number"),
        (["--embed", "a"], {"BUSLOAD_REDIS_URL": "localhost:6379"}, "the Redis URL cannot be read"),
        (
            ["--embed", "a"],
            {"BUSLOAD_REDIS_URL": "unix:///nowhere.sock"},
            "cannot reach Redis at unix:///nowhere",
        ),
    ],
)
def test_a_worker_that_cannot_start_gives_one_line(shared_stack, arguments, env, words):
    done = shared_stack.run("worker", *arguments, env=env)
    assert words in refusal(done)
    assert done.stderr.count("\n") == 1


@pytest.mark.slow
def test_a_model_that_cannot_load_gives_its_name_back_and_fails_what_was_queued(stack, client, tmp_path):
    (folder := tmp_path / "not-a-model").mkdir()
    worker = stack.worker(embed=folder, name="broken", wait=False)
    worker.wait_for(lambda: stack.survey().queues)
    handle = client.embed("queued while it loads")
    assert worker.wait(240) == 1
    assert "Traceback" not in worker.log
    assert worker.log.splitlines()[-1].startswith("busload: ")
    with pytest.raises(busload.RequestFailed) as failure:
        handle.result(0)
    assert failure.value.code == "model_load_failed"
    with pytest.raises(busload.UnknownModel):
        client.embed("a")


@pytest.mark.slow
def test_models_outlive_their_workers_until_removed(stack, client):
    first, _ = stack.cheap(name="first"), stack.cheap(name="second [b]")
    assert client.embed("a").result(60).model == "first"
    stack.run("models", "default", "second [b]", check=True)
    assert client.embed("a").result(60).model == "second [b]"
    assert "second [b]  embed  yes" in stack.run("models", "list").stdout
    assert "still has 1 worker" in refusal(stack.run("models", "remove", "first"))
    assert "'first', 'second [b]'" in refusal(stack.run("models", "default", "third"))

    first.stop()
    stack.run("models", "default", "first", check=True)
    waiting = client.embed("a")
    assert "--force" in refusal(stack.run("models", "remove", "first"))
    stack.run("models", "remove", "first", "--force", check=True)
    assert waiting.status() == "failed"
    (left,) = json.loads(stack.run("models", "list", "--json").stdout)
    assert (left["name"], left["default"], left["workers"]) == ("second [b]", False, 1)
