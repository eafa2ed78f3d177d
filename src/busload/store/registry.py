"""The registry of models and tasks. An entry outlives its workers, so requests queue while none runs."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, cast

import orjson
from pydantic import ValidationError

from busload.errors import BusloadError, ConfigurationError, Conflict, UnknownModel
from busload.kinds import KINDS
from busload.store import scripts
from busload.store.connection.blocking import Connection
from busload.wire.models import ModelInfo, kind_of_queue, name_of_queue, queue_name

# How long a tokenizer outlives its last worker. A job can then start while its workers are scaled to zero.
_TOKENIZER_LIFETIME_MS = 7 * 86_400_000

# Whether a version will answer its model's next requests. It is current and has a worker; another is current;
# a worker is loading, silent or about to be promoted; the name is pinned, and has no worker but standbys; or
# it has none at all.
Outlook = Literal["settled", "replaced", "changing", "only standbys", "no worker"]


class StoredRegistry(NamedTuple):
    """The registry as lua/registry/models.lua gives it."""

    entries: Sequence[bytes] = ()
    defaults: Sequence[bytes] = ()
    versions: Sequence[bytes] = ()
    aliases: Sequence[bytes] = ()
    default_ranks: Sequence[bytes] = ()
    current: Sequence[bytes] = ()
    epoch: bytes | None = None


@dataclass(frozen=True)
class Registry:
    """The registry at one moment."""

    models: dict[tuple[str, str], ModelInfo]  # by kind and name, the current versions
    defaults: dict[str, str]
    versions: dict[tuple[str, str | None], ModelInfo] = field(
        default_factory=dict
    )  # by queue and fingerprint
    aliases: dict[tuple[str, str], str] = field(default_factory=dict)  # by kind and alias, a model's name

    @classmethod
    def decode(cls, reply: Any) -> "Registry":
        entries, defaults, versions, aliases, *_ = reply
        models = sorted(filter(None, map(_known, entries)), key=lambda model: model.queue)
        return cls(
            {(model.kind, model.name): model for model in models},
            as_dict(defaults),
            {(model.queue, model.fingerprint): model for model in filter(None, map(_known, versions))},
            {(kind_of_queue(q), name_of_queue(q)): name for q, name in sorted(as_dict(aliases).items())},
        )

    @classmethod
    def read(cls, connection: Connection) -> "Registry":
        return cls.decode(connection.run(scripts.MODELS, [0])[0])

    def only(self, names: Collection[str] | None) -> "Registry":
        """As a tenant that is held to these models sees it."""
        if names is None:
            return self
        return replace(self, models={key: model for key, model in self.models.items() if model.name in names})

    def names(self) -> Iterator[tuple[str, ModelInfo]]:
        """Each name that a caller can use, with its model. The aliases come last."""
        for kind, name in dict.fromkeys([*self.models, *self.aliases]):
            if model := self.get(kind, name):
                yield name, model

    def get(self, kind: str, name: str | None, fingerprint: str | None = None) -> ModelInfo | None:
        """The model of a name or an alias, or the default of its kind: the current version, or the one given.

        Until a version has loaded, any fingerprint may turn out to be its own.
        """
        key = kind, self.defaults.get(kind, "") if name is None else name
        current = self.models.get(key) or self.models.get((kind, self.aliases.get(key, "")))
        if not (current and fingerprint) or current.fingerprint in (fingerprint, None):
            return current
        return self.versions.get((current.queue, fingerprint))

    def stands_by(self, version: ModelInfo) -> bool:
        return version.fingerprint != self.models[version.kind, version.name].fingerprint

    def find(self, kind: str, name: str | None, fingerprint: str | None = None) -> ModelInfo:
        """`get`, which raises `UnknownModel`, or `Conflict` if the model has no such version."""
        if model := self.get(kind, name, fingerprint):
            return model
        if current := self.get(kind, name):
            found = f"{current.name!r} has the fingerprint {current.fingerprint}"
            message = f"{found}, and no standby has the pinned one"
            raise Conflict(message, code="fingerprint_mismatch", param="fingerprint")
        what = "task" if kind == "task" else f"{kind} model"
        known = ", ".join(repr(other) for of_kind, other in self.models if of_kind == kind)
        if name is None and known:
            raise UnknownModel(
                f"no {what} is the default; name one of {known}, or run `busload models default NAME`",
                param="model",
            )
        missing = f"there is no {what}" + ("" if name is None else f" named {name[:256]!r}")
        start = f"start one with `busload worker --{kind} {'MODULE:FUNCTION' if kind == 'task' else 'MODEL'}`"
        raise UnknownModel(
            f"{missing}; " + (f"the known ones are {known}" if known else start), param="model"
        )


def _known(entry: bytes) -> ModelInfo | None:
    """A later release may have entered a kind, or a shape of entry, that this one must skip."""
    with suppress(ValidationError):
        model = ModelInfo.model_validate_json(entry)
        return model if model.kind in KINDS else None
    return None


def as_dict(fields: Sequence[bytes]) -> dict[str, str]:
    return {key.decode(): value.decode() for key, value in zip(fields[::2], fields[1::2], strict=True)}


def register(connection: Connection, model: ModelInfo) -> bool:
    """Enter a version. One without a fingerprint only reserves its name. False if that is an alias."""
    arguments = {
        "queue": model.queue,
        "kind": model.kind,
        "since": KINDS[model.kind].since,
        "name": model.name,
        "fingerprint": model.fingerprint or False,
    }
    return bool(connection.run(scripts.REGISTER, arguments, [model.model_dump_json().encode()]) == b"done")


def promote(connection: Connection, model: ModelInfo, fingerprint: str) -> None:
    _choose(connection, model, fingerprint=fingerprint)


def set_pinned(connection: Connection, model: ModelInfo, pinned: bool) -> str:
    """Returns the current version."""
    return _choose(connection, model, pinned=pinned)


def outlook(connection: Connection, version: ModelInfo) -> Outlook:
    query = {"queue": version.queue, "fingerprint": version.fingerprint}
    return cast(Outlook, connection.run(scripts.OUTLOOK, [query])[0].decode())


def _choose(connection: Connection, model: ModelInfo, **change: Any) -> str:
    match connection.run(scripts.CHOOSE_VERSION, {"queue": model.queue, **change}):
        case [b"chosen", bytes(fingerprint)]:
            return fingerprint.decode()
        case [b"not loaded"]:
            raise ConfigurationError(f"{model.name!r} has no version yet; wait until a worker has loaded it")
    raise ConfigurationError(
        f"no ready worker has the version {change['fingerprint']!r} of {model.name!r}; "
        "start one, or find its fingerprint with `busload models list`"
    )


def set_alias(connection: Connection, alias: str, model: ModelInfo) -> None:
    """Make an alias, or move it."""
    arguments = {"alias": queue_name(model.kind, alias), "queue": model.queue, "name": model.name}
    match connection.run(scripts.ALIAS, arguments):
        case b"taken":
            raise ConfigurationError(
                f"{alias!r} is the name of a model; remove that, or choose another alias"
            )
        case b"gone":
            raise UnknownModel(f"{model.name!r} has just been removed")


def remove_alias(connection: Connection, kind: str, alias: str) -> None:
    connection.run(scripts.ALIAS, {"alias": queue_name(kind, alias)})


def keep_tokenizer(connection: Connection, model: ModelInfo, packed: bytes, *, replace: bool) -> None:
    """Put off a tokenizer's expiry. It is uploaded only to `replace` it, or if Redis lacks it."""
    arguments = {"model": tokenizer_name(model), "lifetime": _TOKENIZER_LIFETIME_MS}
    if replace or not connection.run(scripts.KEEP_TOKENIZER, arguments):
        connection.run(scripts.KEEP_TOKENIZER, arguments, [packed])


def tokenizer_name(model: ModelInfo) -> str:
    return f"{model.queue}:{model.fingerprint}"


def set_default(connection: Connection, model: ModelInfo) -> None:
    connection.run(scripts.SET_DEFAULT, {"kind": model.kind, "name": model.name})


def take_back(connection: Connection, model: ModelInfo, owner: str, cause: BusloadError) -> None:
    """Undo the reservation of a model that has never loaded. What was queued for it fails with `cause`."""
    _unregister(connection, model, owner=owner, fail=cause.as_dict(), only_if_never_loaded=True)


def remove(connection: Connection, model: ModelInfo, *, force: bool) -> None:
    gone = UnknownModel(f"{model.name!r} was removed before the request could run")
    match _unregister(connection, model, **({"fail": gone.as_dict()} if force else {})):
        case [b"served", workers]:
            raise ConfigurationError(f"{model.name!r} still has {workers} worker(s); stop them first")
        case [b"waiting", _]:
            raise ConfigurationError(f"requests are waiting for {model.name!r}; pass --force to fail them")


def _unregister(connection: Connection, model: ModelInfo, **arguments: Any) -> Any:
    while (reply := connection.run(scripts.UNREGISTER, {"queue": model.queue, **arguments}))[0] == b"again":
        arguments["pass"] = orjson.loads(reply[1])
    return reply
