"""The catalog at one moment, and how a caller's name is looked up in it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from pydantic import BaseModel, ConfigDict

from busload.errors import Conflict, UnknownModel
from busload.store import keys
from busload.wire.models import ModelInfo, kind_of_queue, name_of_queue, queue_name

UNRANKED = -(2**52)


class Entry(BaseModel):
    """A model, if it has versions; an alias; or neither, for a name that was removed.

    A kind's default is the alias whose name is empty.
    """

    model_config = ConfigDict(frozen=True, extra="ignore")

    # When it was last chosen; or if never, minus when it first loaded. Of two memories, the higher wins.
    rank: int = UNRANKED
    alias_of: str | None = None
    versions: dict[str, ModelInfo] = {}  # by fingerprint, which is "" until one has loaded
    current: str = ""
    pinned: bool = False  # no standby is promoted unasked
    safe_until: int = 0  # nor before this time, so that workers can come back after Redis has lost it
    aliases: list[str] = []

    @property
    def model(self) -> ModelInfo | None:
        """The current version."""
        return self.versions.get(self.current)


NO_ENTRY = Entry()


def default_queue(kind: str) -> str:
    return queue_name(kind, "")


@dataclass(frozen=True)
class Catalog:
    entries: Mapping[str, Entry] = field(default_factory=dict)  # by each name's queue
    generation: str = ""
    now: int = 0  # when it was read, in milliseconds on Redis's clock
    allowed: Collection[str] | None = None  # the only models that its reader may see

    def entry(self, queue: str) -> Entry:
        return self.entries.get(queue, NO_ENTRY)

    def with_entry(self, queue: str, entry: Entry) -> "Catalog":
        return replace(self, entries={**self.entries, queue: entry})

    def only(self, names: Collection[str] | None) -> "Catalog":
        """As a tenant that is held to these models sees it."""
        return self if names is None else Catalog(self.entries, self.generation, self.now, names)

    @property
    def models(self) -> dict[tuple[str, str], ModelInfo]:
        """By kind and name, the current versions."""
        current = (entry.model for _, entry in sorted(self.entries.items()))
        return {(model.kind, model.name): model for model in current if model and self._allows(model)}

    @property
    def aliases(self) -> dict[tuple[str, str], str]:
        """By kind and alias, a model's name."""
        return {
            (kind_of_queue(queue), name_of_queue(queue)): entry.alias_of
            for queue, entry in sorted(self.entries.items())
            if entry.alias_of and name_of_queue(queue)
        }

    def default_of(self, kind: str) -> str | None:
        return self.entry(default_queue(kind)).alias_of

    def names(self) -> Iterator[tuple[str, ModelInfo]]:
        """Each name that a caller can use, with its model. The aliases come last."""
        for kind, name in [*self.models, *self.aliases]:
            if model := self.get(kind, name):
                yield name, model

    def get(self, kind: str, name: str | None, fingerprint: str | None = None) -> ModelInfo | None:
        """The model of a name or an alias, or the default of its kind: the current version, or the one given.

        Until a version has loaded, any fingerprint may turn out to be its own.
        """
        entry = NO_ENTRY if name == "" else self.entry(queue_name(kind, name or ""))
        if entry.alias_of:
            entry = self.entry(queue_name(kind, entry.alias_of))
        model = entry.versions.get(fingerprint if fingerprint and entry.current else entry.current)
        return model if model and self._allows(model) else None

    def find(self, kind: str, name: str | None, fingerprint: str | None = None) -> ModelInfo:
        """`get`, which raises `UnknownModel`, or `Conflict` if the model has no such version."""
        if model := self.get(kind, name, fingerprint):
            return model
        if current := self.get(kind, name):
            found = f"{current.name!r} has the fingerprint {current.fingerprint}"
            message = f"{found}, and no standby has the pinned one"
            raise Conflict(message, code="fingerprint_mismatch", param="fingerprint")
        raise UnknownModel(self._why_unknown(kind, name), param="model")

    def queue_of(self, version: ModelInfo) -> str:
        """Where requests for a version go: to its name's queue, or while it stands by, to its own."""
        queue, fingerprint = version.queue, version.fingerprint or ""
        return queue if fingerprint == self.entry(queue).current else keys.version_queue(queue, fingerprint)

    def _allows(self, model: ModelInfo) -> bool:
        return self.allowed is None or model.name in self.allowed

    def _why_unknown(self, kind: str, name: str | None) -> str:
        what = "task" if kind == "task" else f"{kind} model"
        known = ", ".join(repr(other) for of_kind, other in self.models if of_kind == kind)
        if name is None and known:
            return f"no {what} is the default; name one of {known}, or run `busload models default NAME`"
        missing = f"there is no {what}" + ("" if name is None else f" named {name[:256]!r}")
        if known:
            return f"{missing}; the known ones are {known}"
        source = "MODULE:FUNCTION" if kind == "task" else "MODEL"
        return f"{missing}; start one with `busload worker --{kind} {source}`"
