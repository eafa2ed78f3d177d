"""A Redis's primary, replicas and Sentinels, for `status` and `doctor`."""

from collections.abc import Mapping

from pydantic import BaseModel

from busload.store.connection.address import Address
from busload.store.connection.primary import watch_of
from busload.store.connection.replicas import replicas_needed


class Replication(BaseModel):
    primary: str
    replicas: int | None  # online; unknown if INFO is denied
    min_replicas: int
    sentinels: int  # in the URL
    sentinels_answering: int

    @classmethod
    def of(cls, address: Address, info: Mapping[str, str]) -> "Replication | None":
        """Going by the fields of INFO and what this process has seen. None for a Redis that stands alone."""
        online = sum(name.startswith("slave") and "state=online" in about for name, about in info.items())
        if not (online or address.sentinels or address.min_replicas):
            return None
        primary, silent = address.path or address.location, 0
        if address.sentinels:
            watch = watch_of(address)
            primary, silent = watch.location, watch.silent_sentinels
        return cls(
            primary=primary,
            replicas=online if info else None,
            min_replicas=replicas_needed(address),
            sentinels=len(address.sentinels),
            sentinels_answering=len(address.sentinels) - silent,
        )
