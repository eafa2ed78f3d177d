"""Where Redis is: one URL, read once, and spelled as redis-py, Celery and a log each need it."""

import os
import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import SplitResult, parse_qsl, quote, urlsplit

from redis.connection import parse_url

from busload.errors import ConfigurationError

DEFAULT_PORT = 6390
DEFAULT_URL = f"redis://127.0.0.1:{DEFAULT_PORT}/0"

_CELERY_SOCKET = re.compile(r"^(redis\+)?socket:", re.IGNORECASE)
_HOST = re.compile(r"[\w.-]+|[\da-f.]*:[\da-f.:]+(%[\w.-]+)?")  # a name or IPv4; or IPv6, with any zone
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_TLS_OPTIONS = (*_TLS_FILES, "ssl_cert_reqs", "ssl_check_hostname")
_OPTIONS = ("db", "virtual_host", "username", "password", "min_replicas")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_CERT_REQS = {"none": ssl.CERT_NONE, "optional": ssl.CERT_OPTIONAL, "required": ssl.CERT_REQUIRED}
_FORMS = (
    "write it as redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], rediss://... or unix:///PATH[?db=DB], "
    "and percent-encode the password"
)

_SENTINEL_PORT = 26379
_SENTINEL_URL = re.compile(r"sentinel://([^/?#]*@)?([^/?#@]+)([^@]*)", re.IGNORECASE)  # login, hosts, rest
_SENTINEL_OPTIONS = ("master", "min_replicas", "sentinel_username", "sentinel_password", "tls")
_SENTINEL_FORM = (
    "write it as sentinel://[[USER]:PASSWORD@]HOST:PORT[,HOST:PORT...][/DB]?master=NAME, "
    "and percent-encode the passwords"
)


@dataclass(frozen=True)
class Address:
    """One Redis server; or, with `sentinels`, whichever they say is the primary of `master`.

    `host` and `port` are then only a stand-in, for a library that must be given a place.
    """

    host: str = "127.0.0.1"
    port: int = 6379
    path: str | None = None
    db: int = 0
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    tls: dict[str, Any] | None = None
    min_replicas: int | None = 0  # None: one, whenever the Sentinels know of a healthy one
    sentinels: tuple["Address", ...] = ()
    master: str = ""

    @classmethod
    def parse(cls, url: str | None = None) -> "Address":
        """Read `url`, or else BUSLOAD_REDIS_URL, or else the default."""
        url = url or os.environ.get("BUSLOAD_REDIS_URL") or DEFAULT_URL
        if not isinstance(url, str):
            raise ConfigurationError(f"the Redis URL must be a string, not {type(url).__name__}")
        is_sentinel = url.lower().startswith("sentinel")
        try:
            return cls._parse_sentinel(url) if is_sentinel else cls._parse(url)
        except (ValueError, KeyError):
            # Neither the URL nor the parser's describe_problems is shown: either can hold part of a password.
            raise ConfigurationError(
                f"the Redis URL cannot be read; {_SENTINEL_FORM if is_sentinel else _FORMS}"
            ) from None

    @classmethod
    def _parse(cls, url: str, default_port: int = 6379, known: Sequence[str] = _OPTIONS) -> "Address":
        url = _CELERY_SOCKET.sub("unix:", url.lstrip())
        parts, place = urlsplit(url), parse_url(url.partition("?")[0])
        on_socket = parts.scheme == "unix"
        if parts.fragment or _splits_a_password(parts):
            raise ValueError
        # redis-py passes over a misspelt option, and takes /one for database 0 and /1/2 for 12.
        query = _options(parts.query, (*known, *_TLS_OPTIONS) if parts.scheme == "rediss" else known)
        dbs = query.get("db"), query.get("virtual_host"), not on_socket and parts.path.strip("/")
        (db,) = {int(db) for db in dbs if db} or {0}
        address = cls(
            host=place.get("host", cls.host),
            port=place.get("port") or default_port,
            path=place["path"] if on_socket else None,
            db=db,
            username=place.get("username") or query.get("username") or None,
            password=place.get("password") or query.get("password") or None,
            tls=_tls(query) if parts.scheme == "rediss" else None,
            min_replicas=_min_replicas(query),
        )
        # Each of these would otherwise fail far from here, when something connects.
        url.encode()
        address.host.encode("idna")
        if address.db < 0 or "\0" in (address.path or "") or not _HOST.fullmatch(address.host):
            raise ValueError
        return address

    @classmethod
    def _parse_sentinel(cls, url: str) -> "Address":
        if not (found := _SENTINEL_URL.fullmatch(url)):
            raise ValueError
        login, hosts, rest = found.groups("")
        options = _sentinel_options(rest.partition("?")[2])
        scheme = "rediss" if options.get("tls") == "true" else "redis"
        urls = [f"{scheme}://{login}{host}{rest}" for host in hosts.split(",")]
        places = [cls._parse(each, _SENTINEL_PORT, _SENTINEL_OPTIONS) for each in urls]
        if any(not host.partition(":")[0] for host in hosts.split(",")):
            raise ValueError
        username, password = (options.get(f"sentinel_{part}") or None for part in ("username", "password"))
        sentinels = [cls(at.host, at.port, username=username, password=password, tls=at.tls) for at in places]
        replicas = places[0].min_replicas if "min_replicas" in options else None
        return replace(places[0], sentinels=tuple(sentinels), master=options["master"], min_replicas=replicas)

    def __str__(self) -> str:
        """The URL without its users and passwords."""
        if self.sentinels:
            hosts = ",".join(sentinel.location for sentinel in self.sentinels)
            return f"sentinel://{hosts}/{self.db}?master={quote(self.master)}"
        if self.path:
            return f"unix://{self.path}?db={self.db}"
        return f"{'rediss' if self.tls else 'redis'}://{self.location}/{self.db}"

    @property
    def is_started_by_up(self) -> bool:
        """Whether `busload up` starts this Redis, if nothing listens there."""
        return self in [Address(host, DEFAULT_PORT, db=self.db) for host in ("127.0.0.1", "localhost")]

    @property
    def celery_url(self) -> str:
        """For Celery's broker and backend alike. TLS options go beside it, as `tls`."""
        user, password = (quote(part or "", safe="") for part in (self.username, self.password))
        login = f"{user}:{password}@" if user or password else ""
        if self.path:
            return f"redis+socket://{login}{quote(self.path)}?virtual_host={self.db}"
        return f"{'rediss' if self.tls else 'redis'}://{login}{self.location}/{self.db}"

    @property
    def location(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def options(self) -> dict[str, Any]:
        """For a connection of redis-py's, besides the place. With these it never retries by itself."""
        login = {"username": self.username, "password": self.password}
        return {"db": self.db, "protocol": 2, **login, **(self.tls or {})}


def _options(query: str, known: Sequence[str]) -> dict[str, str]:
    """None may go unheeded: a misspelt one would silently cost TLS or durability."""
    pairs = parse_qsl(query, keep_blank_values=True)
    options = dict(pairs)
    if len(options) < len(pairs) or not options.keys() <= set(known):
        # It is not named, since it could be part of a password.
        tls = "" if "ssl_ca_certs" in known else "For TLS, begin it with rediss://. "
        raise ConfigurationError(
            f"the Redis URL has an unknown or repeated option; it takes {', '.join(known)}. "
            f"{tls}Percent-encode any password"
        )
    for name, value in pairs:
        if not (value or name.endswith(("username", "password", "min_replicas"))):
            raise ConfigurationError(f"{name} in the Redis URL is empty; give it a value, or leave it out")
    return options


def _sentinel_options(query: str) -> dict[str, str]:
    options = _options(query, (*_SENTINEL_OPTIONS, *_TLS_OPTIONS))
    if not re.fullmatch("[!-~]+", options.get("master", "")):
        problem = "needs ?master=NAME, with the name that the Sentinels monitor"
    elif options.get("tls", "false") not in ("true", "false"):
        problem = "must have tls=true or tls=false"
    elif options.get("tls") != "true" and options.keys() & _TLS_OPTIONS:
        problem = "has ssl_ options, which need tls=true"
    else:
        return options
    raise ConfigurationError(f"the Sentinel URL {problem}")


def _min_replicas(query: dict[str, str]) -> int:
    count = query.get("min_replicas", "0")
    if not re.fullmatch("[0-9]{1,2}", count):
        raise ConfigurationError("min_replicas in the Redis URL must be a whole number from 0 to 99")
    return int(count)


def _splits_a_password(parts: SplitResult) -> bool:
    """Whether a bare / or ? in the password ended the login early. Its pieces would be shown as the place."""
    if parts.scheme == "unix":
        return bool(parts.netloc) and "@/" in f"{parts.path}?{parts.query}"
    in_query = "password" in dict(parse_qsl(parts.query)) and parts.password is None
    return "@" in parts.path or ("@" in parts.query and not in_query)


def _tls(query: dict[str, str]) -> dict[str, Any]:
    verify = _CERT_REQS.get(query.get("ssl_cert_reqs", "required").lower().removeprefix("cert_"))
    by_name = _BOOLEANS.get(query.get("ssl_check_hostname", "true").lower())
    if verify is None or by_name is None:
        raise ConfigurationError(
            "in the Redis URL, ssl_cert_reqs must be none, optional or required, "
            "and ssl_check_hostname true or false"
        )
    files = {name: query[name] for name in _TLS_FILES if name in query}
    return {"ssl_cert_reqs": verify, "ssl_check_hostname": by_name and verify != ssl.CERT_NONE, **files}
