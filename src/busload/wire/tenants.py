"""A tenant: its name, its settings, and the ids under which its requests are stored."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from busload.errors import ConfigurationError

DEFAULT_TENANT = "default"  # of all work that names none
TENANT_HEADER = "busload_tenant"  # of a message; the default tenant's have none

# Safe as it is in a key, an id, a metric's label and a log line.
TENANT_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,47}")
NAME_RULE = "1 to 48 letters, digits or _.- and starts with a letter or digit"

# No id that a producer accepts starts with "@", and no name holds a ":".
_SCOPE = re.compile(f"@{TENANT_NAME.pattern}:")

USAGE_DAYS = 92  # for how many whole days after it a day's usage is kept
UNLISTED = "(unlisted)"  # in the metrics, all the names that are not in the roster

# The constants of fair shares.
COMPLETION_COST = 2  # a token costs twice as much to write as to read
CONTENDERS = 8  # how many tenants take turns in a worker at once
HEAD_START_TOKENS = 4096  # how far a tenant may be served ahead of one that a worker has enough of

Limit = Annotated[int, Field(ge=1, le=10**12)]


class Tenant(BaseModel):
    """A team's share of the fleet, and what it is held to. None is no limit."""

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)

    name: str = Field(pattern=f"^{TENANT_NAME.pattern}$")
    weight: float = Field(1, ge=0.001, le=10**6)
    requests_per_minute: Limit | None = None
    tokens_per_minute: Limit | None = None
    max_queued_items: Limit | None = None
    models: Annotated[list[str], Field(min_length=1)] | None = None  # and tasks, by name
    top_priority: int = Field(0, ge=0, le=9)  # a more urgent request is lowered to this

    def settings(self) -> dict[str, Any]:
        """These fields, without any that a subclass adds."""
        return self.model_dump(include=set(Tenant.model_fields))


def checked_name(name: Any) -> str:
    """The tenant that a caller named, or the default for None. Raises `ConfigurationError`."""
    if name is None:
        return DEFAULT_TENANT
    if not (isinstance(name, str) and TENANT_NAME.fullmatch(name)):
        raise ConfigurationError(f"{str(name)[:100]!r} cannot name a tenant: a name is {NAME_RULE}")
    return name


def scoped_id(tenant: str, request_id: str) -> str:
    """The id that Redis, workers and Flower know. The default tenant's ids are stored as they are."""
    return request_id if tenant == DEFAULT_TENANT else f"@{tenant}:{request_id}"


def own_id(stored_id: str) -> str:
    """The reverse: the id that the request's own tenant knows."""
    return stored_id[scope.end() :] if (scope := _SCOPE.match(stored_id)) else stored_id
