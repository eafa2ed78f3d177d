"""The routes that need no key: probes, metrics, and the way to the docs."""

from contextlib import suppress
from typing import Literal

from fastapi import Response
from fastapi.responses import RedirectResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel

from busload.errors import BusloadError
from busload.producers.gateway.http.api import Api
from busload.producers.gateway.http.caller import Caller
from busload.wire.tenants import DEFAULT_TENANT

api = Api("Health")


class Health(BaseModel):
    status: Literal["ok"]


@api.route("GET /health", public=True, errors=[])
async def health() -> Health:
    """The process is alive."""
    return Health(status="ok")


@api.route("GET /ready", public=True, errors=[503])
async def ready(caller: Caller) -> Health:
    """Redis answered just now. No worker need be running: requests queue until one is."""
    await caller.app.state.session.catalog()
    return Health(status="ok")


@api.route("GET /metrics", public=True, errors=[], response_class=Response)
async def metrics(caller: Caller) -> Response:
    """For Prometheus. Once keys are in use, tenants' series are only for a key of the tenant `default`."""
    is_operator = False
    with suppress(BusloadError):
        await caller.authenticate()
        is_operator = caller.session.tenant.name == DEFAULT_TENANT
    page = await caller.app.state.scraper.scrape(by_tenant=is_operator)
    return Response(page, media_type=CONTENT_TYPE_LATEST)


@api.route("GET /", public=True, include_in_schema=False)
async def docs() -> Response:
    return RedirectResponse("/docs")
