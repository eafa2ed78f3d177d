"""What workers/celery_node/flower.py takes from Flower's internals, held to the installed Flower."""

import asyncio
import inspect
import time

import pytest
from flower import urls
from flower.events import Events
from flower.views import BaseHandler
from tornado.web import StaticFileHandler

from busload.store.connection.address import Address
from busload.workers.celery_node import flower as ours


@pytest.fixture
async def flower(stack):
    """Not started, so the test alone gives it events."""
    return ours._Flower(Address.parse(stack.url))


def event(kind, hostname="w@h", ago=0, **fields):
    when = time.time() - ago
    return {
        "type": kind,
        "hostname": hostname,
        "timestamp": when,
        "local_received": when,
        "clock": 1,
        **fields,
    }


@pytest.mark.parametrize(
    ("mine", "theirs", "names"),
    [
        (ours._Handler, BaseHandler, "set_default_headers check_xsrf_cookie get_current_user get_broker"),
        (ours._BoundedEvents, Events, "on_event"),
    ],
)
def test_flower_has_the_methods_that_we_replace(mine, theirs, names):
    for name in names.split():
        parameters = [list(inspect.signature(vars(owner)[name]).parameters) for owner in (mine, theirs)]
        assert parameters[0] == parameters[1]


def test_our_handler_comes_first_in_every_route_but_the_static_files():
    handlers = {route[1] if isinstance(route, tuple) else route.handler_class for route in urls.handlers}
    for handler in handlers - {StaticFileHandler}:
        adapted = ours._adapted(handler)
        assert adapted.check_xsrf_cookie is ours._Handler.check_xsrf_cookie
        assert adapted.unauthenticated_api is True


async def test_workers_that_are_long_gone_are_forgotten(flower):
    state = flower.events.state
    for name, kind, ago in [
        ("killed@h", "worker-heartbeat", 1000),
        ("stopped@h", "worker-offline", 1000),
        ("just-stopped@h", "worker-offline", 0),
    ]:
        state.event(event("worker-online", name, ago))
        state.event(event(kind, name, ago))
        flower.workers[name]["stats"] = {}
    flower.refresh_workers()
    assert set(state.workers) == set(state.counter) == set(flower.workers) == {"just-stopped@h"}


async def test_when_flower_is_behind_it_skips_task_events_but_no_heartbeat(flower, monkeypatch):
    monkeypatch.setattr(ours, "_MAX_EVENT_BACKLOG", 3)
    for number in range(10):
        flower.events.on_event(event("task-received", uuid=str(number)))
    flower.events.on_event(event("worker-heartbeat"))
    await asyncio.sleep(0)
    assert flower.events.state.counter["w@h"] == {"task-received": 3, "worker-heartbeat": 1}

    flower.events.on_event(event("task-received", uuid="later"))
    await asyncio.sleep(0)
    assert "later" in flower.events.state.tasks
