"""The parts of a backend's replies that we read: OpenAI's, and what other servers add to them."""

import math
import re
from codecs import BOM_UTF8
from collections.abc import AsyncIterator, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    Field,
    ValidationError,
    model_validator,
)

from busload.workers.engines.remote.faults import unreadable

M = TypeVar("M", bound=BaseModel)

_LINE_END = re.compile(rb"\r\n?|\n")

# A count that cannot be true is estimated instead, like one that is missing.
Count = Annotated[int | None, AfterValidator(lambda count: count if 0 <= (count or 0) < 2**32 else None)]
TokenId = Annotated[int, Field(ge=0, lt=2**32)]
# JSON has no infinity.
Logprob = Annotated[float, Field(lt=math.inf), AfterValidator(lambda logprob: max(logprob, -9999.0))]


class ReplyUsage(BaseModel):
    prompt_tokens: Count = None
    completion_tokens: Count = None
    cached_tokens: Count = Field(None, validation_alias=AliasPath("prompt_tokens_details", "cached_tokens"))


class ReplyEmbedding(BaseModel):
    index: int | None = None
    embedding: str | list[float | None]  # JSON has no NaN, so some servers write null


class EmbeddingsReply(BaseModel):
    data: list[ReplyEmbedding]
    usage: ReplyUsage | None = None

    @model_validator(mode="before")
    @classmethod
    def _own_forms(cls, reply: Any) -> Any:
        """On their own routes, text-embeddings-inference sends the vectors alone, and Ollama has names."""
        if isinstance(reply, list):
            reply = {"embeddings": reply}
        if isinstance(reply, dict) and "data" not in reply and isinstance(reply.get("embeddings"), list):
            usage = {"prompt_tokens": reply.get("prompt_eval_count")}
            return {"data": [{"embedding": vector} for vector in reply["embeddings"]], "usage": usage}
        return reply

    def model_post_init(self, headers: Any) -> None:
        if re.fullmatch("[0-9]{1,9}", counted := headers.get("x-compute-tokens", "")):
            self.usage = ReplyUsage(prompt_tokens=int(counted))  # text-embeddings-inference's


class ReplyScore(BaseModel):
    index: int
    score: float | None = Field(validation_alias=AliasChoices("relevance_score", "score"))


class ScoresReply(BaseModel):
    results: list[ReplyScore]
    usage: ReplyUsage | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_list(cls, reply: Any) -> Any:
        """text-embeddings-inference sends the results alone."""
        return {"results": reply} if isinstance(reply, list) else reply


class TokenizeReply(BaseModel):
    tokens: list[TokenId]


class DetokenizeReply(BaseModel):
    prompt: str


class ReplyTopLogprob(BaseModel):
    token: str
    logprob: Logprob


class ReplyToken(ReplyTopLogprob):
    top_logprobs: list[ReplyTopLogprob] | None = None

    def entry(self, top: int) -> dict[str, Any]:
        best = sorted(self.top_logprobs or [], key=lambda each: -each.logprob)[:top]
        return {"token": self.token, "logprob": self.logprob, "top_logprobs": [r.model_dump() for r in best]}


class ReplyLogprobs(BaseModel):
    """A chat chunk fills `content`; a completion chunk fills the three parallel lists."""

    content: list[ReplyToken] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[Logprob] | None = None
    top_logprobs: list[dict[str, Logprob] | None] | None = None

    def entries(self, top: int) -> list[dict[str, Any]]:
        """In the form of `Delta.logprobs`."""
        return [token.entry(top) for token in self.content or self._from_lists()]

    def _from_lists(self) -> list[ReplyToken]:
        texts = self.tokens or []
        rows = zip(texts, self.token_logprobs or [], self.top_logprobs or [None] * len(texts), strict=False)
        return [
            ReplyToken(
                token=text,
                logprob=logprob,
                top_logprobs=[ReplyTopLogprob(token=t, logprob=value) for t, value in (top or {}).items()],
            )
            for text, logprob, top in rows
        ]


class ReplyToolCall(BaseModel):
    index: int | None = None
    id: str | None = None
    name: str | None = Field(None, validation_alias=AliasPath("function", "name"))
    arguments: str | None = Field(None, validation_alias=AliasPath("function", "arguments"))


class ReplyDelta(BaseModel):
    content: str | None = None
    tool_calls: list[ReplyToolCall] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # llama.cpp's and DeepSeek's name, and once vLLM's


class ReplyChoice(BaseModel):
    text: str | None = None
    delta: ReplyDelta | None = None
    logprobs: ReplyLogprobs | None = None
    finish_reason: str | None = None
    token_ids: list[TokenId] | None = None
    prompt_token_ids: list[TokenId] | None = None

    @property
    def new_text(self) -> str:
        return self.text or (self.delta.content if self.delta else None) or ""

    @property
    def new_reasoning(self) -> str:
        return (self.delta.reasoning or self.delta.reasoning_content or "") if self.delta else ""

    @property
    def new_calls(self) -> list[ReplyToolCall]:
        return (self.delta.tool_calls if self.delta else None) or []


class ReplyChunk(BaseModel):
    choices: list[ReplyChoice] | None = None
    usage: ReplyUsage | None = None
    error: Any = None
    prompt_token_ids: list[TokenId] | None = None

    @property
    def prompt_ids(self) -> list[int] | None:
        """vLLM puts them in the first chunk of a chat, and in the first choice of a completion."""
        return self.prompt_token_ids or (self.choices[0].prompt_token_ids if self.choices else None)


def parse(model: type[M], data: bytes, headers: Mapping[str, str] | None = None) -> M:
    try:
        return model.model_validate_json(data, context=headers)
    except ValidationError:
        raise unreadable() from None


async def chunks(pieces: AsyncIterator[bytes]) -> AsyncIterator[ReplyChunk]:
    """The server-sent events of a streamed reply. One that the connection cut short is dropped."""
    # Not httpx's `aiter_lines`: that also breaks at U+2028 and its kin, which an answer may contain.
    rest = b""
    after_cr = False
    data: list[bytes] = []
    async for received in pieces:
        new = received.removeprefix(b"\n") if after_cr else received  # a CRLF can be cut in two
        after_cr = received.endswith(b"\r")
        *lines, rest = _LINE_END.split(rest + new)
        for line in (line.removeprefix(BOM_UTF8) for line in lines):
            if line.startswith(b"data:"):
                data.append(line.removeprefix(b"data:").strip())
            elif not line.strip():
                event = b"\n".join(data)
                data = []
                if event and event != b"[DONE]":
                    yield parse(ReplyChunk, event)
