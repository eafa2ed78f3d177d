"""What the engines share that make one HTTP call for each batch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

from busload.errors import InvalidRequest, ItemError, TransientError
from busload.kinds.embed import EmbedBody
from busload.kinds.rerank import RerankBody
from busload.workers.engines.protocol import BatchOutput, EngineInfo, EngineOptions, Item, fingerprint
from busload.workers.engines.remote import faults
from busload.workers.engines.remote.backend import Backend
from busload.workers.engines.remote.health import BackendHealth

Row = TypeVar("Row")

BATCH_SIZE = 32  # the most that text-embeddings-inference takes by default
BATCH_TOKENS = 16_384


class Form(NamedTuple):
    """One way to ask for vectors or scores."""

    route: str
    texts_field: str
    extras: Mapping[str, Any]


class RemoteBatchEngine(ABC):
    """A batch engine that speaks the first of `forms` that its backend takes."""

    _dimensions = 0  # an embedder's, which its first probe finds out

    def __init__(self, options: EngineOptions, forms: Iterable[Form], concurrency: int) -> None:
        concurrency = options.backend_concurrency or concurrency
        self._backend = Backend(options, concurrency)
        self._form = self._backend.first_accepted(forms, self._probe)
        self._health = BackendHealth(self._backend, partial(self._probe, self._form))
        facts = {"dimensions": self._dimensions, "prompts": dict(options.prompts)}
        known = {name: fact for name, fact in facts.items() if fact}
        self.info = EngineInfo(
            fingerprint=fingerprint(remote=options.model, **known),
            max_batch_size=options.max_batch_size or BATCH_SIZE,
            max_batch_tokens=options.max_batch_tokens or BATCH_TOKENS,
            description=f"remote, {self._backend.address}, {concurrency} calls at once",
            device="remote",
            concurrency=concurrency,
            dimensions=self._dimensions or None,
        )

    @property
    def outage(self) -> str | None:
        return self._health.outage

    def run(self, items: Sequence[Item]) -> BatchOutput:
        self._health.require_up()
        return self._backend.start(self._run(items)).result()

    def close(self) -> None:
        self._backend.close()

    @abstractmethod
    async def _probe(self, form: Form) -> None:
        """Make the smallest call there is."""

    @abstractmethod
    async def _call(self, items: Sequence[Item]) -> tuple[Sequence[Any], int | None]:
        """A value for each item, and the backend's count of their tokens."""

    async def _run(self, items: Sequence[Item]) -> BatchOutput:
        try:
            values, tokens = await self._call(items)
        except faults.Misconfigured as error:
            # No item is to blame, so splitting the batch would only multiply the calls.
            return BatchOutput([error] * len(items))
        except TransientError as error:
            await self._health.diagnose(error)
            if isinstance(error, faults.Crashed) and len(items) > 1:
                raise ItemError(f"{error.message} to this batch only") from None
            raise
        return BatchOutput(values, tokens=_apportion(tokens, items) if tokens else None)


def check_truncation(body: EmbedBody | RerankBody, *, can_refuse_long_texts: bool) -> None:
    if body.truncation_direction == "left":
        message = "a remote model cuts a long text as it likes, so truncation_direction cannot be left"
        raise InvalidRequest(message, code="unsupported_parameter", param="truncation_direction")
    if body.truncate is False and not can_refuse_long_texts:
        message = "this backend may cut a text without saying so, so truncate=false cannot be honoured"
        raise InvalidRequest(message, code="unsupported_parameter", param="truncate")


def in_order(rows: Sequence[tuple[int, Row]], count: int) -> list[Row]:
    """A reply's rows by their indexes, of which there must be one for each item."""
    by_index = dict(rows)
    if len(rows) != count or by_index.keys() != set(range(count)):
        raise faults.unreadable()
    return [by_index[index] for index in range(count)]


def _apportion(total: int, items: Sequence[Item]) -> list[int]:
    """Share out a batch's token count, which is all that a backend reports, so that the parts sum to it."""
    estimates = list(accumulate((item.tokens for item in items), initial=0))
    marks = [total * part // estimates[-1] for part in estimates]
    return [stop - start for start, stop in pairwise(marks)]
