"""Going on with a constrained answer, by asking for all of it again and leaving out what was sent.

Given the sent tokens as a prompt, a backend would begin its grammar and its parser of tool calls anew.
"""

from dataclasses import replace

from busload.kinds.generate import ToolCallDelta
from busload.wire.results import Json
from busload.workers.engines.protocol import Delta, SavedProgress
from busload.workers.engines.remote import faults


class Replay:
    """Raises an `ItemError` as soon as the new answer departs from what was sent."""

    def __init__(self, sent: SavedProgress) -> None:
        # What the new answer has yet to repeat.
        self._tokens = len(sent.token_ids)
        self._reasoning = sent.reasoning
        self._text = sent.text
        self._arguments = [call.arguments for call in sent.tool_calls]
        self._names = {index: call.name for index, call in enumerate(sent.tool_calls)}

    def unsent(self, delta: Delta) -> Delta:
        """What a delta of the new answer adds."""
        repeats = self._is_behind
        self._reasoning, reasoning = _past(self._reasoning, delta.reasoning)
        self._text, text = _past(self._text, delta.text)
        calls = [call for call in map(self._unsent_call, delta.tool_calls) if call.id or call.arguments]
        token_ids = delta.token_ids[self._tokens :]
        self._tokens -= len(delta.token_ids) - len(token_ids)
        is_new = bool(reasoning or text or calls)
        if self._is_behind and (is_new or delta.finish_reason):
            raise faults.diverged()
        logprobs = delta.logprobs
        if logprobs and repeats:
            logprobs = _covering(logprobs, len(reasoning + text) + sum(len(call.arguments) for call in calls))
        return replace(
            delta, reasoning=reasoning, text=text, tool_calls=calls, token_ids=token_ids, logprobs=logprobs
        )

    @property
    def _is_behind(self) -> bool:
        return bool(self._reasoning or self._text or self._names or any(self._arguments))

    def _unsent_call(self, call: ToolCallDelta) -> ToolCallDelta:
        """A call that was begun keeps its id."""
        if call.index >= len(self._arguments):
            return call
        if call.id and call.name != self._names.pop(call.index):
            raise faults.diverged()
        self._arguments[call.index], arguments = _past(self._arguments[call.index], call.arguments)
        return ToolCallDelta(call.index, arguments=arguments)


def _past(sent: str, piece: str) -> tuple[str, str]:
    """What is left of each, once their common start is gone."""
    shared = min(len(sent), len(piece))
    if sent[:shared] != piece[:shared]:
        raise faults.diverged()
    return sent[shared:], piece[shared:]


def _covering(logprobs: list[Json], characters: int) -> list[Json]:
    """The entries of the tokens that spell the last so many characters."""
    first = len(logprobs)
    while characters > 0 and first:
        first -= 1
        characters -= len(logprobs[first]["token"])
    return logprobs[first:]
