"""A Redis that a release has filled with all that it can hold, and what the release itself reads there.

The functions that are handed to `old.call` run on the release.
"""

import json
from dataclasses import dataclass

import busload
from tests.compatibility.releases import RELEASES
from tests.compatibility.traffic import REQUESTS, read, start_workers
from tests.support.gateway import start_gateway
from tests.support.waiting import wait_until

QUEUE = "busload.embed.cheap"
PRIORITIES = (9, 6, 3, 0)
LINE_LENGTH = 140  # in a list this long, format 2 leaves a cancelled message where it is
LARGE_WORDS = 150_000  # format 2 stores a message with two such texts in pieces


@dataclass
class OldStore:
    is_format_2: bool
    contents: dict  # as `contents_of` gives them
    outcomes: dict  # by id, what a caller saw of each final request
    reports: dict  # by command, what it printed
    key: str | None = None  # an API key of the tenant "red"
    response: dict | None = None  # a stored one


def fill(old):
    is_format_2 = old.release.commit != RELEASES[0]
    redis = old.redis.client
    # The first model of a kind is its default, until a command says otherwise.
    first = old.cheap(name="first", max_queued_items=1, max_kept_bytes=10**6, lease=3)
    workers = [first, *start_workers(old, lease=3, env={"CHEAP_TOKENIZER": "1"}).values()]
    settings = [["models", "default", "cheap", "--kind", "embed"]]
    response = None
    if is_format_2:
        standby = old.cheap(lease=3, wait=False, env={"CHEAP_FINGERPRINT": "cheap-2"})
        gateway = start_gateway(old)
        response = gateway.http.post("/v1/responses", json={"input": "a bus"}).raise_for_status().json()
        gateway.kill()
        workers.append(old.ready(standby))
        settings += [
            ["models", "pin", "cheap", "--kind", "generate"],
            ["models", "alias", "search", "cheap", "--kind", "embed"],
            ["tenants", "set", "red", "--weight", "3"],
            ["keys", "create", "red"],
        ]
    *_, last_printed = old.call(run_commands, settings)
    key = last_printed.strip() if is_format_2 else None

    redis.lpush(QUEUE, b"no message \xff")
    redis.set("callbacks", "no list, so that nothing can be sent here")
    old.call(leave_running, old.url, REQUESTS)
    wait_until(lambda: redis.zcard("busload:delayed") and redis.zcard("busload:outbox"))
    for worker in workers:
        worker.kill()
    redis.delete("callbacks")

    old.call(leave_waiting, old.url, REQUESTS, PRIORITIES, LINE_LENGTH)
    if is_format_2:
        old.call(leave_waiting_in_format_2, old.url, PRIORITIES, LARGE_WORDS)
    final = [*REQUESTS, "cancelled", "expired", "withdrawn"]
    outcomes = dict(zip(final, old.call(read, old.url, final), strict=True))
    commands = ["status", "models list", "dead list", *(["tenants list", "keys list", "usage"] * is_format_2)]
    wait_until(lambda: not redis.zcount("busload:leases", redis.time()[0] * 1000, "+inf"))
    reports = old.call(run_commands, [[*command.split(), "--json"] for command in commands])
    reports = dict(zip(commands, map(json.loads, reports), strict=True))
    return OldStore(is_format_2, contents_of(redis), outcomes, reports, key, response)


def run_commands(commands):
    """What each prints."""
    import contextlib
    import io
    import sys

    from busload.cli import main

    printed = []
    for command in commands:
        sys.argv = ["busload", *command]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            try:
                main()
            except SystemExit as exit:
                assert not exit.code, command
        printed.append(output.getvalue())
    return printed


def leave_running(url, requests):
    """Finish some requests. Leave a callback unsent, a task delayed, and others in the workers' hands."""
    import time

    from tests.support.stock import stock_celery

    with busload.Client(url) as client, stock_celery(url) as app:
        for name, (method, arguments) in requests.items():
            handle = getattr(client, method)(**arguments, request_id=name)
            while handle.status() in ("queued", "running"):
                time.sleep(0.01)
        options = {"name": "busload.embed", "queue": "busload.embed.cheap"}
        callback = app.signature("service.echo", queue="callbacks")
        app.send_task(kwargs={"input": "a link"}, task_id="linked", link=callback, **options).get(60)
        app.send_task(kwargs={"input": "later"}, task_id="delayed", countdown=3600, **options)

        for priority in (9, 6, 3, 0):
            handle = client.embed(
                f"!gate old {priority}", request_id=f"running-{priority}", priority=priority
            )
            while handle.status() == "queued":
                time.sleep(0.01)
        stream = client.generate(prompt="!gate old", request_id="half-generated").stream(timeout=60)
        next(stream)


def leave_waiting(url, requests, priorities, line_length):
    """With no worker running: queue requests in every way, and end some of them where they wait."""
    from tests.support.stock import stock_celery

    with busload.Client(url) as client, stock_celery(url) as app:
        for name, (method, arguments) in requests.items():
            getattr(client, method)(**arguments, request_id=f"queued-{name}")
        for priority in priorities:
            client.embed(f"lane {priority}", request_id=f"lane-{priority}", priority=priority)
            name, options = f"stock-{priority}", {"queue": "busload.embed.cheap", "priority": priority}
            app.send_task("busload.embed", [], {"input": name}, task_id=name, **options)
        client.embed("never", request_id="cancelled").cancel()
        client.embed("never", request_id="expired", expires=0.001)
        client.embed("in time", request_id="dated", expires=3600)
        for n in range(line_length):
            client.embed(f"line {n}", request_id=f"line-{n}", priority=6)
            if n == line_length // 2:
                withdrawn = client.embed("never", request_id="withdrawn", priority=6)
        withdrawn.cancel()


def leave_waiting_in_format_2(url, priorities, large_words):
    import time

    with busload.Client(url) as client, busload.Client(url, tenant="red") as red:
        for priority in priorities:
            red.embed(f"red {priority}", request_id=f"lane-{priority}", priority=priority)
        client.embed("for the standby", request_id="pinned", fingerprint="cheap-2")
        client.embed(["word " * large_words] * 2, request_id="large")
        # This field came with format 2, so every other one of these waits in another list.
        for n in range(6):
            field = {"truncation_direction": "left"} if n % 2 else {}
            client.embed(f"mixed {n}", request_id=f"mixed-{n}", priority=3, **field)
            time.sleep(0.002)  # arrivals are in whole milliseconds


def contents_of(redis):
    """By key, when it expires and its value."""
    return {key: (max(redis.pexpiretime(key), 0), redis.dump(key)) for key in redis.scan_iter()}


def restore(redis, contents):
    redis.flushall()
    pipeline = redis.pipeline()
    for key, (expires, dumped) in contents.items():
        if dumped:
            pipeline.restore(key, expires, dumped, absttl=True)
    pipeline.execute()
