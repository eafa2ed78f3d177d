"""GET /v1/usage: what the caller's tenant has used."""

from datetime import date
from typing import Annotated, Literal

from fastapi import Query
from pydantic import BaseModel

from busload.errors import InvalidRequest
from busload.producers.gateway.http.api import Api
from busload.producers.gateway.http.caller import Caller
from busload.store.usage import DailyUsage

api = Api("Usage")


class UsageList(BaseModel):
    object: Literal["list"]
    data: list[DailyUsage]


@api.route("GET /v1/usage", errors=[400, 503])
async def usage(
    caller: Caller,
    since: Annotated[date, Query(description="The first day, in UTC.")] = date.min,
    until: Annotated[date, Query(description="The last day, in UTC.")] = date.max,
) -> UsageList:
    """The caller's own requests and tokens, by day and model."""
    if since > until:
        raise InvalidRequest(f"since, {since}, is after until, {until}", param="since")
    return UsageList(object="list", data=await caller.session.usage(since, until))
