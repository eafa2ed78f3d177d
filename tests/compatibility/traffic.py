"""Requests of every kind and ending, the workers for them, and what a caller sees of each.

`submit` and `read` run on any version: call them for today's, or hand them to `ReleasedStack.call`.
"""

import os
from pathlib import Path

import busload

TASKS = Path(__file__).with_name("tasks")

# request id: (the client's method, its arguments)
REQUESTS = {
    "embed": ("embed", {"input": ["a bus", "трамвай 🚋", "word " * 600], "dimensions": 4}),
    "embed-partly": ("embed", {"input": ["a ferry", "", "!nan", "word " * 600], "truncate": False}),
    "embed-failed": ("embed", {"input": ["!raise"]}),
    "embed-invalid": ("embed", {"input": "a cab", "dimensions": 9}),
    "generate": ("generate", {"prompt": "the bus", "max_tokens": 5, "logprobs": 2, "seed": 7}),
    "generate-chat": ("generate", {"messages": [{"role": "user", "content": "hi"}], "n": 2}),
    "generate-failed": ("generate", {"prompt": "!raise midway"}),
    "rerank": ("rerank", {"query": "night bus", "documents": ["tea", "a night bus", "a bus"], "top_n": 2}),
    "task": ("submit", {"name": "length", "input": "a bus"}),
    "task-failed": ("submit", {"name": "length", "input": ""}),
}


def start_workers(stack, env=None, **options):
    """A worker of each kind, by kind."""
    kinds = ("embed", "generate", "rerank")
    workers = {kind: stack.cheap(kind, wait=False, env=env, **options) for kind in kinds}
    path = os.pathsep.join([str(TASKS), *filter(None, [os.environ.get("PYTHONPATH")])])
    workers["task"] = stack.worker(task="lengths:lengths", wait=False, env={"PYTHONPATH": path}, **options)
    return {kind: stack.ready(worker) for kind, worker in workers.items()}


def submit(url, requests, prefix=""):
    """Submit requests that are shaped as `REQUESTS`, and give their ids."""
    with busload.Client(url) as client:
        return [
            getattr(client, method)(**arguments, request_id=prefix + name).id
            for name, (method, arguments) in requests.items()
        ]


def read(url, ids):
    """Wait for each request, and give every public attribute of its result or error and of its chunks."""

    def plain(value):
        if hasattr(value, "tolist"):
            return value.tolist()
        if isinstance(value, list):
            return [plain(each) for each in value]
        if isinstance(value, int) or not type(value).__module__.startswith("busload"):
            return value
        names = [name for name in dir(value) if name[0] != "_" and name != "args"]
        attributes = {name: attempt(getattr, value, name) for name in names}
        if type(value).__name__ in busload.__all__:
            attributes["class"] = type(value).__name__
        return {name: each for name, each in attributes.items() if not callable(each)}

    def attempt(function, *arguments):
        try:
            return plain(function(*arguments))
        except busload.BusloadError as error:
            return plain(error)

    def chunks(handle, offset):
        try:
            yield from handle.stream(offset, timeout=60)
        except busload.BusloadError as error:
            yield error

    seen = []
    with busload.Client(url) as client:
        for handle in map(client.handle, ids):
            outcome = {"result": attempt(handle.result, 60), "status": handle.status()}
            if "generate" in handle.id:
                outcome["stream"] = plain(list(chunks(handle, 0)))
                outcome["resumed stream"] = plain(list(chunks(handle, 2)))
            seen.append(outcome)
    return seen


def lost(released, today, ignoring=(), path=""):
    """Where `today` lacks or changes something of `released`, as sentences. A dict may gain keys."""
    if isinstance(released, dict) and isinstance(today, dict):
        pairs = [(key, released[key], today.get(key, "(missing)")) for key in released if key not in ignoring]
    elif isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        pairs = list(zip(range(len(today)), released, today, strict=True))
    else:
        return [] if released == today else [f"{path} was {released!r}, and is {today!r}"]
    return [loss for key, was, now in pairs for loss in lost(was, now, ignoring, f"{path}/{key}")]
