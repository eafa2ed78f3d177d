"""The gateway, put together from its settings."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from fastapi import FastAPI
from starlette.types import ASGIApp

from busload.producers.gateway import health, openapi, other_kinds, rerank, usage
from busload.producers.gateway.batches import routes as batches
from busload.producers.gateway.batches.supervisor import BatchSupervisor
from busload.producers.gateway.data_folder import DataFolder
from busload.producers.gateway.http import errors
from busload.producers.gateway.http.caller import Gateway
from busload.producers.gateway.http.capacity import GatewayLimits
from busload.producers.gateway.http.guard import Guard
from busload.producers.gateway.http.keyring import Keyring
from busload.producers.gateway.http.waits import Waits
from busload.producers.gateway.metrics import Scraper
from busload.producers.gateway.openai import completions, embeddings, models
from busload.producers.gateway.request_api import routes as requests
from busload.producers.gateway.responses import routes as responses
from busload.producers.gateway.tei import routes as tei
from busload.producers.session import Session
from busload.store.connection.address import Address
from busload.store.tenants import Roster
from busload.wire.hosts import AllowedHosts

# A call gives up on Redis within one and a half times this, which keeps a 503 inside two seconds.
REDIS_PATIENCE_SECONDS = 1.2

APIS = [
    embeddings.api,
    completions.api,
    rerank.api,
    rerank.cohere_api,
    other_kinds.api,
    tei.api,
    requests.api,
    responses.api,
    models.api,
    batches.api,
    usage.api,
    health.api,
]
ROUTES = [route for api in APIS for route in api.routes]


@dataclass(frozen=True)
class GatewaySettings:
    address: Address
    data_dir: Path | None = None  # shared by the gateways that serve the same batch files
    request_timeout: float = 600.0
    api_key: str | None = field(default=None, repr=False)
    limits: GatewayLimits = field(default_factory=GatewayLimits)
    listed: Roster | None = None  # in a tenants file
    has_keys: bool = False  # Redis was seen to hold some
    allowed_hosts: str = ""
    allow_eviction: bool = False

    @property
    def keys_required(self) -> bool:
        """From the start. Otherwise they are required once Redis holds one."""
        return self.has_keys or self.api_key is not None or self.listed is not None


def create_app(settings: GatewaySettings, folder: DataFolder, hosts: AllowedHosts, waits: Waits) -> ASGIApp:
    session = Session(settings.address, REDIS_PATIENCE_SECONDS, logs=True)
    keyring = Keyring(session, folder, settings.api_key, settings.listed, required=settings.keys_required)
    supervisor = BatchSupervisor(folder.path, settings.address, keyring.roster)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Keyring]]:
        following = asyncio.create_task(keyring.follow())
        keeping = asyncio.create_task(session.keep_choices())
        supervisor.start()
        yield {"keyring": keyring}  # for the connections
        await asyncio.to_thread(supervisor.stop)
        keeping.cancel()
        following.cancel()
        await session.close()

    app = FastAPI(
        title="busload",
        summary="Durable, batched inference.",
        version="1",
        lifespan=lifespan,
        redoc_url=None,
        # FastAPI's own would export exceptions' messages, which can quote a caller's text.
        telemetry={"tracing": False, "metrics": False, "logs": False},
        exception_handlers=dict.fromkeys([*errors.EXPECTED, Exception], errors.handle),
    )
    app.state.session = session
    app.state.supervisor = supervisor
    app.state.scraper = Scraper(settings.address)
    for api in APIS:
        app.include_router(api.router)
    draft = app.openapi
    document = cache(lambda keys_required: openapi.complete(draft(), ROUTES, keys_required))
    app.openapi = lambda: document(keyring.required)  # type: ignore[method-assign]
    return Guard(app, ROUTES, Gateway(keyring, waits, settings.limits, settings.request_timeout), hosts)
