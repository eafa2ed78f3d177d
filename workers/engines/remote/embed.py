"""Embeddings from a backend: one HTTP call for each batch."""

import asyncio
import base64
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from busload.errors import InvalidRequest, ItemError
from busload.kinds.embed import EmbedBody
from busload.wire.tokenizers import find_prompt
from busload.workers.engines.protocol import EngineOptions, Item
from busload.workers.engines.remote import faults
from busload.workers.engines.remote.backend import PROBE_TEXT, estimate_tokens
from busload.workers.engines.remote.batch import Form, RemoteBatchEngine, check_truncation, in_order
from busload.workers.engines.remote.replies import EmbeddingsReply, ReplyEmbedding

CONCURRENCY = 4

_LONG_PROBE_WORDS = 42_000  # past the 40,960 tokens of Qwen3-Embedding
_LEAST_LIMIT = 64  # a lower count for that many words is no count of tokens
_ADDED_TOKENS = 32  # room for special tokens, and for a prompt of the backend's own
_ENDING = " Zebras sell quartz on Jupiter." * 8
_SAME_VECTOR = 1e-4  # the distance, as a share of its length, that rounding explains within one call

Vector = NDArray[np.float32]

_OPENAI_FORMS = [Form("embeddings", "input", {"encoding_format": name}) for name in ("base64", "float")]
# These servers cut a long text on OpenAI's route, and can be told not to only on their own.
_UNCUT_FORMS = (
    Form("/embed", "inputs", {"truncate": False}),  # text-embeddings-inference
    Form("/api/embed", "input", {"truncate": False}),  # Ollama
)


class _BatchKey(NamedTuple):
    dimensions: int | None
    truncate: bool


class RemoteEmbedder(RemoteBatchEngine):
    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        super().__init__(options, _OPENAI_FORMS, CONCURRENCY)
        self._cutting_form = self._form
        self._uncut_form: Form | None = None  # one in which the backend refuses a long text
        self._safe_tokens: int | None = None  # if there is none, and it cuts: it reads at least so many
        self._counts_tokens = False  # truly, so that a text that it cut has just that count
        self._probe_long_texts()

    def prepare(self, body: EmbedBody) -> list[Item | ItemError]:
        prompt = find_prompt(self._options.prompts, body.prompt_name) if body.prompt_name else ""
        if body.normalize is False and self._normalizes:
            message = "the backend gives only unit vectors, so normalize=false cannot be honoured"
            raise InvalidRequest(message, code="unsupported_parameter", param="normalize")
        check_truncation(body, can_refuse_long_texts=self._uncut_form is not None)
        if body.dimensions and body.dimensions > self._dimensions:
            message = f"dimensions is {body.dimensions}, but the model has only {self._dimensions}"
            raise InvalidRequest(message, param="dimensions")
        key = _BatchKey(
            None if body.dimensions == self._dimensions else body.dimensions,
            self._options.truncate if body.truncate is None else body.truncate,
        )
        truncated = False if self._uncut_form and not key.truncate else None
        return [
            Item(prompt + text, estimate_tokens(prompt + text), truncated, key=key, identity=prompt + text)
            if text
            else ItemError("the text is empty", code="empty_input")
            for text in body.input
        ]

    async def _probe(self, form: Form) -> None:
        (vector,), _ = await self._embed(form, [PROBE_TEXT])
        self._dimensions = self._dimensions or len(vector)
        self._normalizes = bool(abs(np.linalg.norm(vector) - 1) < 0.01)

    def _probe_long_texts(self) -> None:
        """No API says what it does with a text past the model's limit, so send one."""
        long_text = ["a " * _LONG_PROBE_WORDS]
        tokens = 0
        for form in (self._form, *_UNCUT_FORMS):
            if form is not self._form and not self._takes(form):
                continue
            match self._backend.attempt(self._embed, form, long_text):
                case ItemError(code="input_too_long"):
                    self._uncut_form = form
                    break
                case (_, int(count)) if form is self._form:
                    tokens = count
        if self._uncut_form is self._form:
            # vLLM cuts if it is asked to. llama.cpp ignores the field, and OpenAI refuses it.
            asking = self._form._replace(extras={**self._form.extras, "truncate_prompt_tokens": -1})
            self._cutting_form = asking if self._takes(asking) else self._form
        elif self._uncut_form is None:
            self._counts_tokens = _LEAST_LIMIT <= tokens < _LONG_PROBE_WORDS
            self._safe_tokens = tokens if self._counts_tokens else self._probe_words_read()

    def _probe_words_read(self) -> int | None:
        """Over half of the limit of a backend that cuts. None if it is not seen to."""
        words = _LONG_PROBE_WORDS
        while words and self._backend.attempt(self._is_unread_past, "a " * words) is True:
            words //= 2
        return words if 0 < words < _LONG_PROBE_WORDS else None

    def _takes(self, form: Form) -> bool:
        return not isinstance(self._backend.attempt(self._probe, form), faults.Failure)

    async def _call(self, items: Sequence[Item]) -> tuple[list[Vector | ItemError], int | None]:
        dimensions, truncate = cast(_BatchKey, items[0].key)
        texts = [item.payload for item in items]
        if self._safe_tokens and not truncate:
            return await self._embed_uncut(texts, dimensions, self._safe_tokens)
        form = self._cutting_form if truncate else self._uncut_form or self._form
        vectors, tokens = await self._embed(form, texts, dimensions)
        return [self._checked(vector, dimensions) for vector in vectors], tokens

    async def _embed_uncut(
        self, texts: list[str], dimensions: int | None, safe_tokens: int
    ) -> tuple[list[Vector | ItemError], int | None]:
        """Fail what the backend cuts in silence. Each text with bytes enough for a cut goes alone."""
        long = {text for text in texts if len(text.encode()) + _ADDED_TOKENS >= safe_tokens}
        short = [text for text in texts if text not in long]
        outcomes: dict[str, Vector | ItemError] = {}

        async def embed(group: list[str]) -> int:
            vectors, tokens = await self._embed(self._form, group, dimensions)
            outcomes.update(zip(group, (self._checked(v, dimensions) for v in vectors), strict=True))
            return tokens or 0

        async def embed_alone(text: str) -> int:
            tokens = await embed([text])
            if tokens >= safe_tokens if self._counts_tokens else await self._is_unread_past(text):
                outcomes[text] = faults.too_long("the backend did not read to the end")
            return tokens

        counts = await asyncio.gather(*map(embed_alone, long), *([embed(short)] if short else []))
        return [outcomes[text] for text in texts], sum(counts)

    async def _is_unread_past(self, text: str) -> bool:
        """Whether more words would leave its vector as it is."""
        (plain, longer), _ = await self._embed(self._form, [text, text + _ENDING])
        return len(plain) == len(longer) and bool(
            np.linalg.norm(plain - longer) <= _SAME_VECTOR * np.linalg.norm(plain)
        )

    async def _embed(
        self, form: Form, texts: list[str], dimensions: int | None = None
    ) -> tuple[list[Vector], int | None]:
        fields = {form.texts_field: texts, **form.extras} | ({"dimensions": dimensions} if dimensions else {})
        answer = await self._backend.post(form.route, fields, EmbeddingsReply)
        rows = [(place if row.index is None else row.index, row) for place, row in enumerate(answer.data)]
        tokens = answer.usage.prompt_tokens if answer.usage else None
        return [_vector(row) for row in in_order(rows, len(texts))], tokens

    def _checked(self, vector: Vector, dimensions: int | None) -> Vector | ItemError:
        if len(vector) == (dimensions or self._dimensions):
            return vector if np.isfinite(vector).all() else ItemError("the backend returned NaN or infinity")
        if dimensions:
            return faults.unsupported("dimensions", f"returned {len(vector)} dimensions, not {dimensions}")
        message = f"the backend's vectors went from {self._dimensions} to {len(vector)} dimensions"
        return faults.Misconfigured(f"{message}; if its model has changed, restart the worker")


def _vector(row: ReplyEmbedding) -> Vector:
    try:
        if isinstance(row.embedding, str):
            vector = np.frombuffer(base64.b64decode(row.embedding, validate=True), "<f4").astype(np.float32)
        else:
            vector = np.array(row.embedding, np.float32)
    except ValueError:
        raise faults.unreadable() from None
    if not vector.size:
        raise faults.unreadable()
    return vector
