"""The names by which a server that asks for no key may be called.

Any web site can point its own name at 127.0.0.1, and its pages may then read a server there as their own (DNS
rebinding). Only the Host header gives that away.
"""

import socket
from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

# No site can own these, nor a name under .localhost.
_LOCAL_NAMES = frozenset({"localhost", "host.docker.internal", "host.containers.internal"})


class AllowedHosts:
    """Addresses, local names and `listed` ones. Beyond loopback, any name will do if none is listed."""

    def __init__(self, listening_on: str, listed: str = "") -> None:
        names = {_name_in(name) for name in listed.split(",")} - {""}
        self._any = "*" in names or not (names or _is_loopback(listening_on))
        self._names = _LOCAL_NAMES | names | {_name_in(listening_on)} - {""}

    def allow(self, header: str | None) -> bool:
        return self._any or not header or _is_among(header, self._names)  # every browser sends the header


@lru_cache(maxsize=16)
def _is_among(header: str, names: frozenset[str]) -> bool:
    name = _name_in(header)
    with suppress(ValueError):
        return bool(ip_address(name))
    return name in names or name.endswith(".localhost")


def _name_in(authority: str) -> str:
    with suppress(ValueError):
        return (urlsplit(f"//{authority.strip()}").hostname or "").removesuffix(".")
    return ""


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    with suppress(OSError, UnicodeError):  # listening there will fail, and say why
        found = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
        return any(ip_address(address[0]).is_loopback for *_, address in found)
    return False
