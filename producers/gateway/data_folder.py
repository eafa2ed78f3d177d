"""--data-dir: which fleet it belongs to, and what it remembers for when Redis loses its data."""

import logging
import secrets
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from busload.errors import BusloadError, ConfigurationError
from busload.producers.jobs.journal import sync, write_atomically
from busload.settings import default_data_dir
from busload.store import fleet
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection

log = logging.getLogger(__name__)

_OWNER, _LOCK, _HAD_KEYS = "fleet.json", "fleet.lock", "had-keys"
_LATER_FLEETS = "fleets"  # in the default folder, whose top is the first fleet's


class Owner(BaseModel):
    """A fleet. Its id outlasts a change of address, and its address outlasts a loss of data."""

    v: int = 1
    id: str
    redis: str


@dataclass
class DataFolder:
    """All of it blocks."""

    path: Path
    owner: Owner
    had_keys: bool = False

    @classmethod
    def claim(cls, given: Path | None, address: Address) -> Self:
        """The given folder, unless it is another fleet's; or this fleet's part of the default one."""
        top = given or default_data_dir()
        fleet_id, outage = _ask_id(address)
        redis = str(address).replace("//localhost:", "//127.0.0.1:")
        owner = Owner(id=fleet_id or secrets.token_hex(8), redis=redis)
        try:
            _make_private(top)
            with FileLock(top / _LOCK):
                owners = _owners_of([top] if given else [top, *sorted(top.glob(f"{_LATER_FLEETS}/*"))])
                if path := _path_of(owner, owners):
                    owner.id = fleet_id or owners[path].id
                elif top not in owners:
                    path = top
                elif given or outage:
                    raise _taken(top, owners[top], outage)
                else:
                    _make_private(path := top / _LATER_FLEETS / owner.id)
                if owners.get(path) != owner:
                    write_atomically(path / _OWNER, owner.model_dump_json().encode())
                return cls(path, owner, (path / _HAD_KEYS).exists())
        except OSError as error:
            problem = f"cannot use {top} ({error.strerror}); pass another --data-dir"
        with suppress(OSError):
            if (top / _OWNER).exists():
                raise ConfigurationError(problem)
        log.warning("%s", problem)  # nothing was ever kept there, and only Batches need it
        return cls(top, owner)

    def remember_keys(self) -> None:
        self.had_keys = True
        with self._writing():
            (self.path / _HAD_KEYS).touch()
            sync(self.path)

    def remember_id(self, fleet_id: str) -> None:
        self.owner.id = fleet_id
        with self._writing(), FileLock(self.path / _LOCK):
            write_atomically(self.path / _OWNER, self.owner.model_dump_json().encode())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            log.warning("cannot write to %s (%s); pass another --data-dir", self.path, error.strerror)


def _ask_id(address: Address) -> tuple[str | None, BusloadError | None]:
    try:
        with closing(Connection(address, timeout=1.0)) as connection:
            return fleet.read_id(connection), None
    except BusloadError as error:
        return None, error


def _make_private(path: Path) -> None:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Neither a mounted volume nor the likes of /tmp is ours to close. What we put there is private by itself.
    if not path.stat().st_mode & stat.S_ISVTX:
        with suppress(PermissionError):
            path.chmod(0o700)


def _owners_of(paths: list[Path]) -> dict[Path, Owner]:
    owners = {}
    for path in paths:
        try:
            owners[path] = Owner.model_validate_json((path / _OWNER).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            pass
        except ValidationError:
            raise ConfigurationError(f"{path / _OWNER} is damaged; delete it, and start again") from None
    return owners


def _path_of(wanted: Owner, owners: dict[Path, Owner]) -> Path | None:
    by_id = [path for path, owner in owners.items() if owner.id == wanted.id]
    by_address = [path for path, owner in owners.items() if owner.redis == wanted.redis]
    return next(iter(by_id + by_address), None)


def _taken(path: Path, owner: Owner, outage: BusloadError | None) -> ConfigurationError:
    doubt = f", and Redis cannot say whether this is the same one ({outage.message})" if outage else ""
    return ConfigurationError(
        f"{path} belongs to the fleet at {owner.redis}{doubt}; pass another --data-dir, "
        f"or delete {path / _OWNER} if that fleet has moved to this Redis"
    )
