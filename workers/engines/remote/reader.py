"""One attempt at an answer: from a backend's stream to deltas."""

from collections.abc import Callable
from typing import Any

from busload.batching.text_stream import BROKEN, StopFilter
from busload.errors import ItemError, TransientError
from busload.workers.engines.protocol import Delta, SavedProgress
from busload.workers.engines.remote import faults, resume
from busload.workers.engines.remote.backend import Backend
from busload.workers.engines.remote.calls import BackendCall
from busload.workers.engines.remote.replies import ReplyChoice, ReplyUsage
from busload.workers.engines.remote.tool_calls import CallReader

_FINISH_REASONS = {
    "stop": "stop",
    "eos_token": "stop",
    "stop_sequence": "stop",
    "tool_calls": "stop",  # whether there were any is for `AnswerReader.last` to say
    "length": "length",
}
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class AnswerReader:
    """It sends deltas as they come, and keeps what the last delta needs."""

    def __init__(
        self, backend: Backend, sequence: int, call: BackendCall, send: Callable[[Delta], None]
    ) -> None:
        self.finish_reason: str | None = None
        self.prompt_ids: list[int] | None = None  # as the backend reports them
        self.token_ids: list[int] = []
        self._backend = backend
        self._call = call
        self._send = send
        # Some servers send the stop string that ended an answer.
        self.stops = StopFilter(call.body.stop)
        self._tool_calls = CallReader()
        self._unsent = Delta(sequence)
        self._resumed_prompt: list[int] | None = None
        self._chunks = 0
        self._usage = ReplyUsage()

    async def read(self, call: BackendCall) -> None:
        await self._read(call, self._take)
        if self.finish_reason is None:
            raise TransientError("the backend ended its stream")

    async def resume(self, sent: SavedProgress) -> None:
        """Have the backend go on from the tokens that were sent, whose text may not all have been."""
        prompt = self._resumed_prompt = await resume.tokenize(self._backend, self._call)
        self.token_ids = list(sent.token_ids)
        decoded = await resume.detokenize(self._backend, self.token_ids)
        # vLLM garbles the text that follows half a character, so finish the character and decode it here.
        for _ in range(_LONGEST_CHARACTER - 1):
            if decoded.endswith(BROKEN) and self._room() != 0:
                one_more = resume.continuation(self._call, prompt + self.token_ids, 1)
                await self._read(one_more, self._take_tokens)
                decoded = await resume.detokenize(self._backend, self.token_ids)
        reasoning, text = resume.unsent(decoded, sent)
        self._take_text(reasoning, text)
        if self._room() == 0:
            self.finish_reason = self.finish_reason or "length"
        if self.finish_reason is None:
            thinking = bool(sent.reasoning) and not (sent.text or text)
            await self.read(resume.continuation(self._call, prompt + self.token_ids, self._room(), thinking))

    def last(self, error: ItemError | None = None) -> Delta:
        last = Delta(self._unsent.sequence, error=error) if error else self._unsent
        if not error:
            last.text += self.stops.flush()
            last.finish_reason = self.finish_reason
            if self.finish_reason == "stop" and self._tool_calls.has_calls:
                last.tool_calls = [*last.tool_calls, *self._tool_calls.finish()]
                last.finish_reason = "tool_calls"
        prompt_ids = self._resumed_prompt or self.prompt_ids
        last.prompt_tokens = len(prompt_ids or ()) or self._usage.prompt_tokens or self._call.prompt_tokens
        last.cached_tokens = min(self._usage.cached_tokens or 0, last.prompt_tokens)
        last.completion_tokens = len(self.token_ids) or self._usage.completion_tokens or self._chunks
        return last

    def _room(self) -> int | None:
        limit = self._call.body.max_tokens
        return None if limit is None else max(limit - len(self.token_ids), 0)

    async def _read(self, call: BackendCall, take: Callable[[ReplyChoice], None]) -> None:
        expected = self._resumed_prompt + self.token_ids if self._resumed_prompt else None
        self.prompt_ids = None
        async with self._backend.stream(call.fields) as chunks:
            async for chunk in chunks:
                if chunk.error:
                    raise faults.explain(_status(chunk.error), str(chunk.error), call.fields)
                self._usage = chunk.usage or self._usage
                if self.prompt_ids is None and chunk.choices:
                    self.prompt_ids = chunk.prompt_ids
                    # A backend that ignored the ids would begin the answer anew.
                    if expected and self.prompt_ids != expected:
                        raise faults.interrupted("the stream broke")
                for choice in chunk.choices or ():
                    if self.stops.stopped and choice.new_text:
                        return  # the backend has run past the stop string
                    take(choice)

    def _take(self, choice: ReplyChoice) -> None:
        self._take_tokens(choice)
        if choice.finish_reason == "content_filter":
            raise faults.Refused("the backend's content filter ended the answer", code="content_filter")
        self.finish_reason = self.finish_reason or _FINISH_REASONS.get(choice.finish_reason or "")
        self._unsent.tool_calls = [*self._unsent.tool_calls, *self._tool_calls.read(choice.new_calls)]
        self._take_text(choice.new_reasoning, choice.new_text)
        if choice.finish_reason and self.finish_reason is None:
            raise TransientError("the backend gave up")

    def _take_tokens(self, choice: ReplyChoice) -> None:
        delta, logprobs = self._unsent, []
        if (top := self._call.body.logprobs) is not None:
            logprobs = choice.logprobs.entries(top) if choice.logprobs else []
            if choice.new_text and not logprobs and not self._chunks:
                raise faults.unsupported("logprobs", "sends no logprobs")
            delta.logprobs = (delta.logprobs or []) + logprobs
        self._chunks += bool(choice.new_text or choice.new_reasoning or choice.new_calls or logprobs)
        self.token_ids += choice.token_ids or ()
        delta.token_ids = [*delta.token_ids, *(choice.token_ids or ())]

    def _take_text(self, reasoning: str, text: str) -> None:
        """Tokens without text wait for the next with some, and the final ones for the last delta.

        So what was sent never ends in a marker or an end token, from which no other call could go on.
        """
        delta = self._unsent
        delta.reasoning += reasoning
        delta.text += self.stops.feed(text)
        if self.stops.stopped:
            self.finish_reason = "stop"
        if (delta.text or delta.reasoning or delta.tool_calls) and self.finish_reason is None:
            self._unsent = Delta(delta.sequence)
            self._send(delta)


def _status(error: Any) -> int:
    """vLLM and llama.cpp put the status that an error event would have had in its `code`."""
    code = error.get("code") if isinstance(error, dict) else None
    return code if isinstance(code, int) and 400 <= code < 600 else 500
