"""A worker that is only its calls to Redis, each made when a test says."""

from busload.settings import WorkerSettings
from busload.store.claims import Update
from busload.workers.runtime.claim_policy import Order
from busload.workers.runtime.feeds import Feeds
from busload.workers.runtime.lifecycle.membership import Membership
from busload.workers.runtime.lifecycle.registration import Registration

_ROOM = [100, 0, 0, 0]


class Pretend:
    """Of a line's model. With no fingerprint, it is still loading."""

    def __init__(self, line, fingerprint, lease_seconds=3600, **facts):
        settings = WorkerSettings.read(embed=line.model.name, lease=lease_seconds)
        self._membership = Membership(settings, "pretend", 10**6, lambda: line.connection)
        self.lease = self._membership.lease
        self._registration = Registration(settings.served()[0], line.model.name, self.lease)
        self.model = line.model.model_copy(update={"fingerprint": fingerprint, **facts})
        self._registration.models = {"": self.model}
        self._registration.reserve()

    def renew(self, state="ready"):
        """Returns the current version, as the worker then knows it."""
        serves = {self.model.queue: {"fingerprint": self.model.fingerprint, "state": state}}
        worker = {"name": self.lease.owner, "host": "h", "pid": 1, "serves": serves}
        self._membership.renew(worker, [self._registration], {})
        return self._registration.catalog.entry(self.model.queue).current

    def claim(self):
        feeds, order = Feeds({"": self.model}, self.lease, lambda lane: set()), Order(_ROOM, {})
        requests = [
            each for feed in feeds.by_queue.values() for each in feeds.claim(feed, order, 0, False, 1)
        ]
        return [request.claim for request in requests]

    def finish(self, claims, state="succeeded", **more):
        return self.lease.settle([Update(claim, state=state, result=b"{}", **more) for claim in claims])

    def leave(self):
        self.lease.reconcile([], leaving=True)
