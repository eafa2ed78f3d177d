"""A generation's events: made from the engine's deltas, and replayed when another worker takes over."""

from collections.abc import Sequence

import orjson

from busload.errors import ItemError, RequestTooLarge
from busload.kinds.generate import GenerateBody, ToolCallDelta
from busload.kinds.generate.answers import join_tool_calls
from busload.wire.results import Event, Usage, decode_item_error
from busload.wire.text import mend_all
from busload.workers.engines.protocol import STREAM_INTERRUPTED, Delta, Item, SavedProgress
from busload.workers.runtime.request import PartialAnswer, Request, detached


def record(request: Request, index: int, delta: Delta) -> None:
    event = Event(index=index, text=delta.text, token_ids=delta.token_ids)
    if delta.reasoning:
        event["reasoning"] = delta.reasoning
    if delta.tool_calls:
        event["tool_calls"] = [call.as_dict() for call in delta.tool_calls]
    if delta.logprobs is not None:
        event["logprobs"] = delta.logprobs
    if delta.error:
        event["error"] = delta.error.as_dict()
    elif delta.finish_reason:
        event["finish_reason"] = delta.finish_reason
        event["usage"] = {
            "prompt_tokens": delta.prompt_tokens,
            "cached_tokens": delta.cached_tokens,
            "completion_tokens": delta.completion_tokens,
        }
    if not request.stream.size:
        event["timing"] = request.timing
    try:
        encoded = orjson.dumps(event)
    except TypeError:  # a remote server sent half a surrogate pair
        encoded = orjson.dumps(event := mend_all(event))
    request.stream.unsent.append(encoded)
    _apply(request, event)
    _limit(request, len(encoded))


def replay(request: Request, events: Sequence[bytes]) -> None:
    request.stream.stored = len(events)
    for encoded in events:
        _apply(request, orjson.loads(encoded))
        _limit(request, len(encoded))


def progress(request: Request, index: int) -> SavedProgress | None:
    """Where an answer stands, or None if it has ended."""
    answer = request.values[index] or PartialAnswer()
    if isinstance(answer, ItemError) or answer.finish_reason:
        return None
    calls = join_tool_calls(answer.tool_calls)
    return SavedProgress(list(answer.token_ids), "".join(answer.pieces), "".join(answer.reasoning), calls)


def cannot_continue(request: Request) -> bool:
    """Whether an earlier worker's events are in the way: another version's, or no use to the engine."""
    if request.pinned and request.body:
        return request.pinned != request.body.fingerprint
    return any(isinstance(value, ItemError) and value.code == STREAM_INTERRUPTED for value in request.values)


def usage(request: Request) -> Usage:
    """As at OpenAI, a prompt counts once however many answers it has. Failed answers count too."""
    n = request.body.n if isinstance(request.body, GenerateBody) else 1
    by_prompt: dict[int, dict[str, int]] = {}
    completion = 0
    for index, answer in sorted(request.stream.begun.items()):
        if isinstance(item := request.items[index], Item):
            # The engine's counts come only with an answer's end. A remote one may send no ids.
            so_far = len(answer.token_ids) or len(answer.pieces)
            counts = answer.usage or {
                "prompt_tokens": item.tokens,
                "cached_tokens": 0,
                "completion_tokens": so_far,
            }
            by_prompt.setdefault(index // n, counts)
            completion += counts["completion_tokens"]
    prompt = sum(counts["prompt_tokens"] for counts in by_prompt.values())
    cached = sum(counts["cached_tokens"] for counts in by_prompt.values())
    return Usage(prompt, completion, prompt + completion, cached)


def _limit(request: Request, added_bytes: int) -> None:
    """End a request whose answers outgrow the limit, as a remote model's can without `max_tokens`."""
    assert request.body is not None
    request.stream.size += added_bytes
    try:
        # An event takes up to twice what it adds to the result.
        request.body.check_result_size(request.stream.size // 2)
    except RequestTooLarge as error:
        request.error = detached(error)


def _apply(request: Request, event: Event) -> None:
    index = event["index"]
    answer = request.values[index] = request.values[index] or PartialAnswer()
    if isinstance(answer, ItemError):
        return
    if event["token_ids"] or event["text"] or "error" not in event:
        request.stream.begun[index] = answer
        answer.pieces.append(event["text"])
    answer.token_ids.extend(event["token_ids"])
    if "reasoning" in event:
        answer.reasoning.append(event["reasoning"])
    if "tool_calls" in event:
        answer.tool_calls.extend(map(ToolCallDelta.from_dict, event["tool_calls"]))
    if "logprobs" in event:
        answer.logprobs = answer.logprobs or []
        answer.logprobs += event["logprobs"]
    if "error" in event:
        request.values[index] = decode_item_error(event["error"])
        request.unanswered -= 1
    elif "finish_reason" in event:
        answer.finish_reason, answer.usage = event["finish_reason"], event["usage"]
        request.unanswered -= 1
