"""From busload's results and events to the replies of OpenAI's API, whole or streamed. No I/O."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate

import orjson

from busload.kinds.embed import from_base64
from busload.kinds.generate import Completion, GenerateResult
from busload.producers.gateway.http.endpoint import ApiCall, input_usage, truncation
from busload.producers.gateway.http.payloads import encode
from busload.producers.gateway.openai.functions import as_function_call
from busload.wire.results import Event, Json, Result, Usage, decode_item_error


def embedding_reply(call: ApiCall, result: Result[Json]) -> Json:
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": _floats(slot["embedding"]) if call.as_floats else slot["embedding"],
            **truncation(slot["truncated"]),
        }
        for index, slot in enumerate(result._values())
    ]
    return {"object": "list", "data": data, "model": result.model, "usage": input_usage(result)}


def _floats(stored: str) -> orjson.Fragment:
    """Encoded a vector at a time, so that no one call holds the GIL for a whole large reply."""
    return orjson.Fragment(encode(from_base64(stored)))


def chat_reply(call: ApiCall, result: GenerateResult) -> Json:
    def choice(answer: Completion) -> Json:
        return {"message": assistant_message(answer), "logprobs": _chat_logprobs(answer.logprobs)}

    reply = _generation_reply("chat.completion", result, choice)
    if call.as_function_call:
        reply["choices"] = [*map(as_function_call, reply["choices"])]
    return reply


def assistant_message(answer: Completion) -> Json:
    message: Json = {"role": "assistant", "content": answer.text, "refusal": None}
    if answer.reasoning:
        message["reasoning"] = answer.reasoning
    if answer.tool_calls:
        message["content"] = answer.text or None
        message["tool_calls"] = [_tool_call(call.id, call.name, call.arguments) for call in answer.tool_calls]
    return message


def _tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _tool_call_delta(piece: Json) -> Json:
    """Clients join every string that they get, so only a call's first piece names it."""
    if "id" in piece:
        return {"index": piece["index"], **_tool_call(piece["id"], piece["name"], piece["arguments"])}
    return {"index": piece["index"], "function": {"arguments": piece["arguments"]}}


def completion_reply(call: ApiCall, result: GenerateResult) -> Json:
    def choice(answer: Completion) -> Json:
        return {"text": answer.text, "logprobs": _completion_logprobs(answer.logprobs)}

    return _generation_reply("text_completion", result, choice)


def _generation_reply(kind: str, result: GenerateResult, choice: Callable[[Completion], Json]) -> Json:
    choices = [
        {"index": index, **choice(answer), "finish_reason": answer.finish_reason}
        for index, answer in enumerate(result._values())
    ]
    head = _heading(kind, result.id, result.model, result.fingerprint)
    return head | {"choices": choices, "usage": generation_usage(result.usage)}


class Chunker:
    """Shapes one stream, of a chat or of a text completion."""

    def __init__(self, call: ApiCall, request_id: str, model: str, fingerprint: str | None) -> None:
        self._call = call
        self._chat = call.items == "messages"
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        self._head = _heading(kind, request_id, model, fingerprint)
        if call.include_usage:
            self._head["usage"] = None
        self._begun: set[int] = set()
        self._offsets = Counter[int]()

    def chunks(self, event: Event) -> Iterator[Json]:
        """Raises the error of an answer that failed."""
        if "error" in event:
            raise self._call.item_failure(event["index"], decode_item_error(event["error"]))
        choices = self._chat_choices(event) if self._chat else self._text_choices(event)
        for choice in map(as_function_call, choices) if self._call.as_function_call else choices:
            blank = {"index": event["index"], "logprobs": None, "finish_reason": None}
            yield self._head | {"choices": [blank | choice]}

    def usage(self, usage: Usage) -> Json:
        return self._head | {"choices": [], "usage": generation_usage(usage)}

    def _chat_choices(self, event: Event) -> Iterator[Json]:
        if event["index"] not in self._begun:
            self._begun.add(event["index"])
            yield {"delta": {"role": "assistant", "content": ""}}
        if "reasoning" in event:
            yield {"delta": {"reasoning": event["reasoning"]}}
        if event["text"] or event.get("logprobs"):
            yield {"delta": {"content": event["text"]}, "logprobs": _chat_logprobs(event.get("logprobs"))}
        for piece in event.get("tool_calls", ()):
            yield {"delta": {"tool_calls": [_tool_call_delta(piece)]}}
        if "finish_reason" in event:
            yield {"delta": {}, "finish_reason": event["finish_reason"]}

    def _text_choices(self, event: Event) -> Iterator[Json]:
        index, tokens, reason = event["index"], event.get("logprobs"), event.get("finish_reason")
        if event["text"] or tokens or reason:
            logprobs = _completion_logprobs(tokens, self._offsets[index])
            self._offsets[index] += sum(len(token["token"]) for token in tokens or ())
            yield {"text": event["text"], "logprobs": logprobs, "finish_reason": reason}


def _heading(kind: str, request_id: str, model: str, fingerprint: str | None) -> Json:
    return {
        "id": request_id,
        "object": kind,
        "created": int(time.time()),
        "model": model,
        "system_fingerprint": fingerprint,
    }


def generation_usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _chat_logprobs(tokens: list[Json] | None) -> Json | None:
    return None if tokens is None else {"content": token_logprobs(tokens), "refusal": None}


def token_logprobs(tokens: list[Json], unknown_bytes: list[int] | None = None) -> list[Json]:
    """Each token and its rivals, with their bytes."""

    def with_bytes(token: Json) -> Json:
        # A token that is part of a character is spelled with U+FFFD, and those are not its bytes.
        text = token["token"]
        encoded = unknown_bytes if "\ufffd" in text else [*text.encode()]
        return {"token": text, "logprob": token["logprob"], "bytes": encoded}

    return [
        with_bytes(token) | {"top_logprobs": [*map(with_bytes, token["top_logprobs"])]} for token in tokens
    ]


def _completion_logprobs(tokens: list[Json] | None, offset: int = 0) -> Json | None:
    """Offsets count characters of the answer, from `offset`. The chosen token stands among its rivals."""
    if tokens is None:
        return None
    spelled = [token["token"] for token in tokens]
    return {
        "tokens": spelled,
        "token_logprobs": [token["logprob"] for token in tokens],
        "top_logprobs": [
            {rival["token"]: rival["logprob"] for rival in (*token["top_logprobs"], token)}
            for token in tokens
        ],
        "text_offset": list(accumulate(map(len, spelled), initial=offset))[:-1],
    }
