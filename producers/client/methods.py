"""The methods that `Client` and `AsyncClient` share, one for each kind of request."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Literal,
    ParamSpec,
    Protocol,
    TypedDict,
    Unpack,
    cast,
    overload,
)

from pydantic import BaseModel

from busload.kinds.classify import Classify
from busload.kinds.embed import Embed
from busload.kinds.generate import Generate, ReasoningEffort
from busload.kinds.rerank import Rerank
from busload.kinds.task import Task, pack_input
from busload.wire.bodies import Body, TruncationDirection
from busload.wire.kind import Kind, R
from busload.wire.results import Json

if TYPE_CHECKING:
    from busload.producers.client.asynchronous import AsyncClient, AsyncHandle
    from busload.producers.client.blocking import Client, Handle

P = ParamSpec("P")


class Options(TypedDict, total=False):
    """What every call takes."""

    request_id: str | None  # the idempotency key; made up if not given
    priority: int  # 0 (first, and the default) to 9
    expires: float | None  # seconds from now by which it must be done
    block: bool | float  # wait for room, for ever or this many seconds, instead of raising Overloaded
    fingerprint: str | None  # run on this version of the model, or fail


class ModelOptions(Options, total=False):
    model: str | None  # else the default of its kind


class GenerateOptions(ModelOptions, total=False):
    max_tokens: int | None
    temperature: float
    top_p: float
    top_k: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    n: int
    logprobs: int | None
    ignore_eos: bool
    min_p: float
    logit_bias: dict[int, float] | dict[str, float] | None
    response_format: type[BaseModel] | Json | None  # a pydantic model, a JSON schema, or OpenAI's field
    structured_outputs: Json | None  # one of choice, regex, json and grammar
    tools: Iterable[Json] | None
    tool_choice: str | Json | None
    parallel_tool_calls: bool
    chat_template_kwargs: Json | None
    continue_final_message: bool
    reasoning_effort: ReasoningEffort | None


class _Method(Protocol[P, R]):
    """How a method looks to a type checker: it gives a handle, which the asyncio client must await."""

    @overload
    def __get__(self, client: "Client", _: Any) -> Callable[P, "Handle[R]"]: ...
    @overload
    def __get__(
        self, client: "AsyncClient", _: Any
    ) -> Callable[P, Coroutine[Any, Any, "AsyncHandle[R]"]]: ...


def _submits(kind: type[Kind[Any, R]]) -> Callable[[Callable[Concatenate[Any, P], Json]], _Method[P, R]]:
    """Make a method submit the fields that it returns, as a request of this kind."""
    body = kind().body

    def decorate(fields_of: Callable[Concatenate[Any, P], Json]) -> _Method[P, R]:
        @functools.wraps(fields_of)
        def method(self: "Methods", /, *args: P.args, **kwargs: P.kwargs) -> object:
            return self._submit(body, fields_of(self, *args, **kwargs))

        return cast(_Method[P, R], method)

    return decorate


class Methods(ABC):
    """Each method returns a handle once Redis has the request."""

    @_submits(Embed)
    def embed(
        self,
        input: str | Iterable[str],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        normalize: bool | None = None,
        truncate: bool | None = None,
        truncation_direction: TruncationDirection = None,
        **options: Unpack[ModelOptions],
    ) -> Json:
        """Embed one text or several. A text that is too long fails, unless `truncate` lets it be cut."""
        return {
            "input": _listed(input),
            "dimensions": dimensions,
            "prompt_name": prompt_name,
            "normalize": normalize,
            "truncate": truncate,
            "truncation_direction": truncation_direction,
            "encoding_format": "base64",
            **options,
        }

    @_submits(Generate)
    def generate(
        self,
        prompt: str | Iterable[str] | None = None,
        *,
        messages: Iterable[Mapping[str, Any]] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Json:
        """Continue a prompt or several, or answer chat messages. The defaults are OpenAI's."""
        return {
            "prompt": _listed(prompt),
            "messages": _listed(messages),
            **options,
            "stop": _listed(options.get("stop")),
            "tools": _listed(options.get("tools")),
            "response_format": _response_format(options.get("response_format")),
        }

    @_submits(Rerank)
    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        prompt_name: str | None = None,
        allow_empty: bool = False,
        truncate: bool = True,
        truncation_direction: TruncationDirection = None,
        max_tokens_per_doc: int | None = None,
        activation: Literal["sigmoid", "none"] | None = None,
        **options: Unpack[ModelOptions],
    ) -> Json:
        """Score each document against the query."""
        return {
            "query": query,
            "documents": _listed(documents),
            "top_n": top_n,
            "prompt_name": prompt_name,
            "allow_empty": allow_empty,
            "truncate": truncate,
            "truncation_direction": truncation_direction,
            "max_tokens_per_doc": max_tokens_per_doc,
            "activation": activation,
            **options,
        }

    @_submits(Classify)
    def classify(
        self,
        input: str | Iterable[str | Sequence[str] | Mapping[str, str]],
        *,
        top_n: int | None = None,
        allow_empty: bool = False,
        truncate: bool | None = None,
        truncation_direction: TruncationDirection = None,
        activation: Literal["sigmoid", "softmax", "none"] | None = None,
        **options: Unpack[ModelOptions],
    ) -> Json:
        """Label one text, or each of several texts and pairs. One pair is `[(first, second)]`."""
        return {
            "input": _listed(input),
            "top_n": top_n,
            "allow_empty": allow_empty,
            "truncate": truncate,
            "truncation_direction": truncation_direction,
            "activation": activation,
            **options,
        }

    @_submits(Task)
    def submit(self, name: str, input: Any, **options: Unpack[Options]) -> Json:
        """Give one input to a task made with `busload.batched`: JSON's values, bytes and NumPy arrays."""
        return {**options, "model": name, "input": pack_input(input), "encoding_format": "base64"}

    @abstractmethod
    def _submit(self, body: type[Body], arguments: Json) -> object: ...


def _response_format(value: Any) -> Any:
    """A dictionary that is not OpenAI's field is the schema itself."""
    if isinstance(value, dict) and value.get("type") not in ("text", "json_object", "json_schema"):
        return {"type": "json_schema", "json_schema": {"schema": value}}
    return value


def _listed(value: Any) -> Any:
    """Generators, arrays and data frame columns count as lists. The rest is left for validation to judge."""
    if isinstance(value, str | bytes | list | Mapping) or not isinstance(value, Iterable):
        return value
    return list(value)
