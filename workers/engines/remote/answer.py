"""One answer from a backend, read from as many calls as it takes."""

from collections.abc import Callable
from dataclasses import replace

from busload.errors import ItemError, TransientError
from busload.kinds.generate.answers import ToolCallDelta, join_tool_calls
from busload.workers.engines.protocol import Delta, SavedProgress
from busload.workers.engines.remote import conformance, faults, resume
from busload.workers.engines.remote.backend import Backend
from busload.workers.engines.remote.calls import BackendCall
from busload.workers.engines.remote.reader import AnswerReader
from busload.workers.engines.remote.replay import Replay


def join(earlier: Delta, later: Delta) -> Delta:
    """One delta that says what the two do."""
    later.text = earlier.text + later.text
    later.reasoning = earlier.reasoning + later.reasoning
    later.tool_calls = [*earlier.tool_calls, *later.tool_calls]
    later.token_ids = [*earlier.token_ids, *later.token_ids]
    if earlier.logprobs:
        later.logprobs = earlier.logprobs + (later.logprobs or [])
    return later


class RemoteAnswer:
    """An answer, as far as it has been sent. Each `attempt` goes on from there."""

    def __init__(
        self, sequence: int, call: BackendCall, progress: SavedProgress, send: Callable[[Delta], None]
    ) -> None:
        self.sequence = sequence
        self.call = call
        self.deltas_sent = 0
        self._send = send
        self._token_ids = list(progress.token_ids)
        self._text = progress.text
        self._reasoning = progress.reasoning
        self._tool_calls = [
            ToolCallDelta(index, call.id, call.name, call.arguments)
            for index, call in enumerate(progress.tool_calls)
        ]

    @property
    def can_go_on(self) -> bool:
        has_ids = bool(self._token_ids) and resume.WITH_IDS.keys() <= self.call.fields.keys()
        return has_ids or self.call.is_constrained or not self._has_begun

    async def attempt(self, backend: Backend) -> Delta:
        """Read to the end, and return the last delta. Raises `TransientError` if it is worth another go."""
        call, sent_calls = self.call, join_tool_calls(self._tool_calls)
        sent = SavedProgress(list(self._token_ids), self._text, self._reasoning, sent_calls)
        # A constrained answer is asked for again whole. Any other goes on from its token ids.
        resumes = self._has_begun and not call.is_constrained
        replay = Replay(SavedProgress() if resumes else sent)
        reader = AnswerReader(backend, self.sequence, call, lambda delta: self._note(replay.unsent(delta)))
        try:
            try:
                await (reader.resume(sent) if resumes else reader.read(call))
            except TransientError as error:
                # After the finish reason, all that a cut can take is the token counts.
                if reader.finish_reason is None:
                    if self.can_go_on:
                        raise
                    return reader.last(faults.interrupted(error.message))
            last = replay.unsent(reader.last())
        except ItemError as error:
            return reader.last(error)
        if not call.is_constrained or last.finish_reason == "length":
            return last
        # The last delta waits until the whole answer is known to be right.
        calls = join_tool_calls([*self._tool_calls, *last.tool_calls])
        violation = await conformance.violation(call.body, self._text + last.text, calls)
        if violation and reader.stops.stopped:
            return replace(last, finish_reason="length")  # as when the built-in engine is cut by one
        return reader.last(violation) if violation else last

    @property
    def _has_begun(self) -> bool:
        return bool(self._token_ids or self._text or self._reasoning or self._tool_calls)

    def _note(self, delta: Delta) -> None:
        if delta.text or delta.reasoning or delta.tool_calls:
            self.deltas_sent += 1
            self._token_ids += delta.token_ids
            self._text += delta.text
            self._reasoning += delta.reasoning
            self._tool_calls += delta.tool_calls
            self._send(delta)
