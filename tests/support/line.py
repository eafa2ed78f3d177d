"""One queue, driven through its scripts with no worker and no client."""

from contextlib import closing, contextmanager
from functools import partial
from itertools import count, islice

from busload.store import scripts
from busload.store.admission import Admission
from busload.store.catalog import edits
from busload.store.catalog.storage import edit_catalog, read_catalog
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.leases import Lease
from busload.store.records import Line as Place
from busload.wire.messages import encode_message
from busload.wire.models import ModelInfo


def register(connection, model):
    edit_catalog(connection, partial(edits.register, model=model), [model.queue, f"busload.{model.kind}."])


class Line:
    def __init__(self, connection, name, **facts):
        facts = {"max_queued_items": 10**7, "max_queued_bytes": 10**10, "result_ttl": 3600, **facts}
        self.model = ModelInfo(kind="embed", name=name, fingerprint="cheap-1", **facts)
        self.queue, self.connection = self.model.queue, connection
        self.lease = Lease(connection, name, 3600, 3600)
        self.ids = (f"{name}-{number}" for number in count())
        register(connection, self.model)

    @property
    def generation(self):
        return read_catalog(self.connection, [self.queue]).generation

    def admit(self, requests, text="kettle", lane=0, tenant="default", **more):
        """Queue so many requests, and return their ids. `more` is for their `Admission`s."""
        ids, kwargs = list(islice(self.ids, requests)), b'{"input":["%b"]}' % text.encode()
        route = self.model, Place(lane, tenant, self.queue), self.generation
        for start in range(0, requests, 256):
            some = ids[start : start + 256]
            messages = [encode_message(id, "d", "busload.embed", self.queue, 0, kwargs, {}) for id in some]
            entries = [
                Admission(id, "d", *route, m, **more).entry() for id, m in zip(some, messages, strict=True)
            ]
            assert self.connection.run(scripts.ADMIT, entries, messages) == [b"accepted"] * len(some)
        return ids

    def claim(self, room, passing=None):
        return self.lease.claim(self.queue, self.generation, room, passing)

    def cancel(self, ids):
        assert set(self.connection.run(scripts.CANCEL, [{"id": id} for id in ids])) == {b"cancelled"}


@contextmanager
def line_on(stack, name="cheap", **facts):
    with closing(Connection(Address.parse(stack.url), timeout=60)) as connection:
        yield Line(connection, name, **facts)
