"""The gateway, put together from its settings."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from fastapi import APIRouter, FastAPI, Response
from fastapi.responses import RedirectResponse
from starlette.types import ASGIApp

from busload.producers.gateway import metrics, usage
from busload.producers.gateway.batches import routes as batches
from busload.producers.gateway.batches.upload import MAX_UPLOAD_BYTES
from busload.producers.gateway.calls import Shortcut, SyncCalls
from busload.producers.gateway.data_folder import DataFolder
from busload.producers.gateway.http import errors
from busload.producers.gateway.http.capacity import GatewayLimits
from busload.producers.gateway.http.guard import Guard
from busload.producers.gateway.http.keyring import Keyring
from busload.producers.gateway.http.payloads import json_reply
from busload.producers.gateway.http.waits import Waits
from busload.producers.gateway.openai import models
from busload.producers.gateway.openapi import document
from busload.producers.gateway.request_api import routes
from busload.producers.gateway.responses import routes as responses
from busload.producers.gateway.tei import routes as tei
from busload.producers.session import Session
from busload.store.connection.address import Address
from busload.store.tenants import Roster
from busload.wire.hosts import AllowedHosts

# A call gives up on Redis within one and a half times this, which keeps a 503 inside two seconds.
REDIS_PATIENCE_SECONDS = 1.2

UPLOAD_PATH = "/v1/files"
# The paths whose limit is not that of one request. FastAPI reads a new batch's JSON, whatever that costs.
BODY_LIMITS = {UPLOAD_PATH: MAX_UPLOAD_BYTES, "/v1/batches": 256 * 2**10}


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

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        following = asyncio.create_task(keyring.follow())
        keeping = asyncio.create_task(session.keep_choices())
        yield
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
        exception_handlers=dict.fromkeys(errors.HANDLED, errors.handle),
    )
    calls = SyncCalls(waits, settings.request_timeout)
    inference = [calls.router(), tei.router(calls.answer, settings.limits.connections)]
    guard = partial(Guard, keyring=keyring, hosts=hosts, body_limits=BODY_LIMITS, count=metrics.count)
    app.add_middleware(guard)

    for router in inference:
        app.include_router(router)
    app.include_router(routes.router(waits))
    app.include_router(responses.router(waits, settings.request_timeout))
    app.include_router(models.router())
    app.include_router(batches.router(folder.path, settings.address, keyring.roster))
    app.include_router(usage.router())
    app.include_router(_health(session))
    app.include_router(metrics.router(settings.address))
    app.add_api_route("/", lambda: RedirectResponse("/docs"), include_in_schema=False)
    document(app, keyed=lambda: keyring.required)
    return Shortcut(app, inference, guard)


def _health(session: Session) -> APIRouter:
    routes = APIRouter(tags=["Health"])

    @routes.get("/health")
    async def health() -> Response:
        """The process is alive."""
        return json_reply({"status": "ok"})

    @routes.get("/ready")
    async def ready() -> Response:
        """Redis answered just now. No worker need be running: requests queue until one is."""
        await session.registry()
        return json_reply({"status": "ok"})

    return routes
