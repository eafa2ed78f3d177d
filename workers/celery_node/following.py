"""Gives Celery's broker and backend the connections that follow the primary, as busload's own do.

kombu's Sentinel transport would stay with an old primary for as long as that kept its connections open.
tests/store/test_failover.py holds this to the installed kombu and Celery.
"""

from typing import Any

import kombu
from celery import Celery
from celery.backends.redis import RedisBackend
from kombu.connection import ConnectionPool
from kombu.transport import redis as transport

from busload.store.connection.address import Address
from busload.store.connection.sockets import blocking_class

# kombu's own pauses grow to 30 s, long after a failover is over.
_RECONNECT_PAUSES = {"interval_start": 0.5, "interval_step": 0.5, "interval_max": 2}


def follow_primary(app: Celery, address: Address) -> None:
    # Any of them may wait in silence, since neither library sets a timeout.
    options = {"address": address, "is_subscriber": True}

    class Channel(transport.Channel):  # type: ignore[misc]
        connection_class = connection_class_ssl = blocking_class(address)

        def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
            return {**super()._connparams(asynchronous), **options}

    class Pool(ConnectionPool):  # type: ignore[misc]
        def new(self) -> Any:
            pooled = super().new()  # of kombu's own class, whatever the pool's connection is
            pooled.get_transport_cls = self.connection.get_transport_cls
            return pooled

    class Connection(kombu.Connection):  # type: ignore[misc]
        def get_transport_cls(self) -> type:
            return following_transport

        def Pool(self, limit: int | None = None, **options: Any) -> Any:
            return Pool(self, limit, **options)

        def _ensure_connection(self, *args: Any, **kwargs: Any) -> Any:
            pauses = _RECONNECT_PAUSES if len(args) <= 2 else {}  # or they are among the arguments
            return super()._ensure_connection(*args, **pauses | kwargs)

    class Backend(RedisBackend):  # type: ignore[misc]
        def _get_pool(self, **params: Any) -> Any:
            return super()._get_pool(**params | options | {"connection_class": blocking_class(address)})

    following_transport = type("Transport", (transport.Transport,), {"Channel": Channel})
    app.amqp.Connection = Connection
    app._get_backend = lambda: Backend(app=app, url=address.celery_url)
