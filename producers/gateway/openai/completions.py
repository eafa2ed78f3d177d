"""OpenAI's /v1/chat/completions and /v1/completions, whole or streamed."""

import time
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

import orjson

from busload.errors import InvalidRequest
from busload.kinds.generate import GenerateBody
from busload.producers.gateway.call import Call, flag_of, input_usage
from busload.producers.gateway.http.api import Api
from busload.producers.gateway.http.sse import frame
from busload.producers.gateway.openai import schemas
from busload.producers.gateway.openai.functions import as_function_call, as_tools
from busload.producers.gateway.synchronous import synchronous
from busload.wire.results import Event, Json, Snapshot, decode_item_error

api = Api("Inference")

_CHUNKS = "With `stream`: a `data:` line for each chunk, then `data: [DONE]` or one that holds an `error`."


class _GenerationCall(Call):
    body: GenerateBody
    refused_field: str  # the other route's `items_field`
    reply_object: str
    chunk_object: str

    def __init__(self, fields: Json) -> None:
        if fields.get(self.items_field) is None:
            raise InvalidRequest(f"{self.items_field} is required", param=self.items_field)
        if fields.get(refused := self.refused_field) is not None:
            raise InvalidRequest(
                f"{refused} is not supported here", code="unsupported_parameter", param=refused
            )
        if not isinstance(stream_options := fields.get("stream_options"), dict | None):
            raise InvalidRequest("stream_options must be an object", param="stream_options")
        super().__init__(GenerateBody.parse(fields), fields)
        self.stream = flag_of(fields, "stream")
        self._include_usage = flag_of(stream_options or {}, "include_usage")
        self._created = int(time.time())

    def choice(self, answer: Json) -> Json:
        raise NotImplementedError

    def deltas(self, event: Event) -> Iterator[Json]:
        """A choice for each chunk that the event makes."""
        raise NotImplementedError

    def reply(self, result: Json) -> Json:
        choices = [{"index": index, **self.choice(answer)} for index, answer in enumerate(result["items"])]
        head = self._head(self.reply_object, result["id"], result["model"], result["fingerprint"])
        return head | {"choices": choices, "usage": generation_usage(result)}

    def frames(self, snapshot: Snapshot) -> Iterator[bytes]:
        head = self._head(self.chunk_object, snapshot.id, snapshot.model, snapshot.fingerprint)
        if self._include_usage:
            head["usage"] = None
        for event in map(orjson.loads, snapshot.events):
            if "error" in event:
                raise self.item_failure(event["index"], decode_item_error(event["error"]))
            blank = {"index": event["index"], "logprobs": None, "finish_reason": None}
            for delta in self.deltas(event):
                yield frame(head | {"choices": [blank | delta]})
        if snapshot.final:
            result = self.result(snapshot, with_items=False)
            if self._include_usage:
                yield frame(head | {"choices": [], "usage": generation_usage(result)})
            yield b"data: [DONE]\n\n"

    def _head(self, kind: str, request_id: str, model: str, fingerprint: str | None) -> Json:
        return {
            "id": request_id,
            "object": kind,
            "created": self._created,
            "model": model,
            "system_fingerprint": fingerprint,
        }


@synchronous(
    api, "/v1/chat/completions", body=schemas.chat_request, response_model=schemas.ChatReply, events=_CHUNKS
)
class ChatCall(_GenerationCall):
    """Answer a conversation, whole or as a stream."""

    items_field, refused_field = "messages", "prompt"
    reply_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, fields: Json) -> None:
        super().__init__(as_tools(fields))
        self._has_functions = bool(fields.get("functions"))
        self._begun: set[int] = set()  # the answers whose role has been sent

    def item_name(self, index: int) -> str:
        return "messages"

    def choice(self, answer: Json) -> Json:
        choice = {
            "message": assistant_message(answer),
            "logprobs": _chat_logprobs(answer.get("logprobs")),
            "finish_reason": answer["finish_reason"],
        }
        return as_function_call(choice) if self._has_functions else choice

    def deltas(self, event: Event) -> Iterator[Json]:
        return map(as_function_call, self._deltas(event)) if self._has_functions else self._deltas(event)

    def _deltas(self, event: Event) -> Iterator[Json]:
        if event["index"] not in self._begun:
            self._begun.add(event["index"])
            yield {"delta": {"role": "assistant", "content": ""}}
        if "reasoning" in event:
            yield {"delta": {"reasoning": event["reasoning"]}}
        if event["text"] or event.get("logprobs"):
            yield {"delta": {"content": event["text"]}, "logprobs": _chat_logprobs(event.get("logprobs"))}
        for piece in event.get("tool_calls", ()):
            yield {"delta": {"tool_calls": [{"index": piece["index"], **_tool_call(piece)}]}}
        if "finish_reason" in event:
            yield {"delta": {}, "finish_reason": event["finish_reason"]}


@synchronous(
    api,
    "/v1/completions",
    body=schemas.completion_request,
    response_model=schemas.CompletionReply,
    events=_CHUNKS,
)
class CompleteCall(_GenerationCall):
    """Continue each prompt, whole or as a stream."""

    items_field, refused_field = "prompt", "messages"
    reply_object = chunk_object = "text_completion"

    def __init__(self, fields: Json) -> None:
        if fields.get("max_tokens") is None:
            fields = fields | {"max_tokens": schemas.COMPLETION_MAX_TOKENS}
        super().__init__(fields)
        self._offsets = Counter[int]()  # the characters of each answer that have been sent

    def item_name(self, index: int) -> str:
        return f"prompt[{index // self.body.n}]"

    def choice(self, answer: Json) -> Json:
        logprobs = _completion_logprobs(answer.get("logprobs"))
        return {"text": answer["text"], "logprobs": logprobs, "finish_reason": answer["finish_reason"]}

    def deltas(self, event: Event) -> Iterator[Json]:
        index, tokens, reason = event["index"], event.get("logprobs"), event.get("finish_reason")
        if event["text"] or tokens or reason:
            logprobs = _completion_logprobs(tokens, self._offsets[index])
            self._offsets[index] += sum(len(token["token"]) for token in tokens or ())
            yield {"text": event["text"], "logprobs": logprobs, "finish_reason": reason}


def generation_usage(result: Json) -> Json:
    return input_usage(result) | {
        "completion_tokens": result["usage"]["completion_tokens"],
        "prompt_tokens_details": {"cached_tokens": result["usage"]["cached_tokens"]},
    }


def assistant_message(answer: Json) -> Json:
    message: Json = {"role": "assistant", "content": answer["text"], "refusal": None}
    if "reasoning" in answer:
        message["reasoning"] = answer["reasoning"]
    if "tool_calls" in answer:
        message |= {"content": answer["text"] or None, "tool_calls": [*map(_tool_call, answer["tool_calls"])]}
    return message


def _tool_call(call: Json) -> Json:
    """Or a piece of one. Clients join every string that they get, so only the first piece names it."""
    if "id" not in call:
        return {"function": {"arguments": call["arguments"]}}
    function = {"name": call["name"], "arguments": call["arguments"]}
    return {"id": call["id"], "type": "function", "function": function}


def _chat_logprobs(tokens: list[Json] | None) -> Json | None:
    return None if tokens is None else {"content": token_logprobs(tokens), "refusal": None}


def token_logprobs(tokens: list[Json], unknown_bytes: list[int] | None = None) -> list[Json]:
    """Each token and its alternatives, with their bytes."""

    def with_bytes(token: Json) -> Json:
        # A token that is part of a character is spelled with U+FFFD, and those are not its bytes.
        text = token["token"]
        encoded = unknown_bytes if "\ufffd" in text else [*text.encode()]
        return {"token": text, "logprob": token["logprob"], "bytes": encoded}

    return [
        with_bytes(token) | {"top_logprobs": [*map(with_bytes, token["top_logprobs"])]} for token in tokens
    ]


def _completion_logprobs(tokens: list[Json] | None, offset: int = 0) -> Json | None:
    """Offsets count characters of the answer, from `offset`. The chosen token is among `top_logprobs`."""
    if tokens is None:
        return None
    spelled = [token["token"] for token in tokens]
    return {
        "tokens": spelled,
        "token_logprobs": [token["logprob"] for token in tokens],
        "top_logprobs": [
            {top["token"]: top["logprob"] for top in (*token["top_logprobs"], token)} for token in tokens
        ],
        "text_offset": list(accumulate(map(len, spelled), initial=offset))[:-1],
    }
