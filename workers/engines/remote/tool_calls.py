"""A backend's streamed tool calls, in the one form that busload sends."""

from collections.abc import Sequence

from busload.kinds.generate import ToolCallDelta
from busload.kinds.generate.answers import new_call_id
from busload.workers.engines.remote import faults
from busload.workers.engines.remote.replies import ReplyToolCall


class CallReader:
    """Backends differ: some leave out a call's index or id, and some repeat its id and name in each piece."""

    def __init__(self) -> None:
        self._ids: list[str] = []
        self._has_arguments: list[bool] = []
        self._positions: dict[int | None, int] = {}  # of the latest call with each of the backend's indexes

    @property
    def has_calls(self) -> bool:
        return bool(self._ids)

    def read(self, pieces: Sequence[ReplyToolCall]) -> list[ToolCallDelta]:
        return [delta for delta in map(self._read, pieces) if delta.id or delta.arguments]

    def finish(self) -> list[ToolCallDelta]:
        """Some send nothing for a function that has no parameters."""
        return [ToolCallDelta(n, arguments="{}") for n, has in enumerate(self._has_arguments) if not has]

    def _read(self, piece: ReplyToolCall) -> ToolCallDelta:
        name, arguments = piece.name, piece.arguments or ""
        position = self._positions.get(piece.index)
        if position is not None and not (name and piece.id and piece.id != self._ids[position]):
            self._has_arguments[position] |= bool(arguments)
            return ToolCallDelta(position, arguments=arguments)
        if not name:
            raise faults.unreadable()
        position = self._positions[piece.index] = len(self._ids)
        self._ids.append(piece.id or new_call_id())
        self._has_arguments.append(bool(arguments))
        return ToolCallDelta(position, self._ids[position], name, arguments)
