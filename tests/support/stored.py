"""Records and the catalog, read and changed behind the back of the processes under test."""

from functools import partial

import orjson

from busload.store import keys
from busload.store.catalog.storage import edit_catalog, read_catalog
from busload.store.records import DEATHS_OF_A_SUSPECT, read_record
from tests.support.tenants import connect


def record_of(stack, stored_id):
    """Empty if the request is unknown."""
    return read_record(stack.redis.client.get(keys.RECORD + stored_id) or b"{}")


def holder_of(stack, handle):
    """The process that runs a request. A worker's own `held` is only as new as its last heartbeat."""
    record = record_of(stack, handle.id)
    assert record["state"] == "running"
    pid = orjson.loads(stack.redis.client.hget(keys.WORKERS, record["owner"]))["pid"]
    return next(process for process in stack.processes if process.pid == pid)


def twice_killed(stack, handle):
    """Make a suspect of a request that no worker can claim meanwhile."""
    record = record_of(stack, handle.id) | {"deaths": DEATHS_OF_A_SUSPECT}
    stack.redis.client.set(keys.RECORD + handle.id, orjson.dumps(record))
    return handle


def catalog_of(stack):
    with connect(stack) as connection:
        return read_catalog(connection)


def edit_model(stack, edit, kind="embed", name="cheap", **arguments):
    """Make one of the changes in store/catalog/edits.py, without the cost of starting a command."""
    with connect(stack) as connection:
        edit_catalog(connection, partial(edit, model=read_catalog(connection).find(kind, name), **arguments))
