"""Readers of an answer's tokens, which sort what the model writes into reasoning, text and tool calls."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from busload.batching.text_stream import Detokenizer, StopFilter
from busload.kinds.generate.answers import ToolCallDelta, new_call_id
from busload.workers.engines.generation.chat.shape import Calling, ReplyShape
from busload.workers.engines.generation.chat.syntax import Thinking
from busload.workers.engines.generation.chat.tagged import CallParser

T = TypeVar("T")
Waits = Generator[None, None, T]  # it yields whenever it needs more text


@dataclass(slots=True)
class Unsent:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


class Reply:
    """An answer that is all text. What any reader gives depends on the tokens alone, but for calls' ids."""

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str]) -> None:
        self.unsent = Unsent()
        self.has_calls = False
        self.is_malformed = False  # its calls could not be read, and are in its text
        self._detokenizer = detokenizer
        self._stops = StopFilter(stops)
        self._has_thought = False
        self._spaces = ""  # at the end of the reasoning so far

    @property
    def is_stopped(self) -> bool:
        """Whether its text has reached a stop string. Those do not apply to reasoning or to calls."""
        return self._stops.stopped

    def feed(self, token: int) -> None:
        self._read(self._detokenizer.feed(token))

    def end(self, *, is_cut: bool) -> None:
        self._read(self._detokenizer.flush())
        self._release(is_cut)
        self.unsent.text += self._stops.flush()

    def _read(self, text: str) -> None:
        self._emit_text(text)

    def _release(self, is_cut: bool) -> None:
        """Give up whatever was held back, since nothing more will come."""

    def _emit_text(self, text: str) -> None:
        self.unsent.text += self._stops.feed(text)

    def _emit_reasoning(self, text: str) -> None:
        """Add to the reasoning, which is sent without the whitespace around it."""
        text = self._spaces + text if self._has_thought else text.lstrip()
        thought = text.rstrip()
        self._spaces = text[len(thought) :]
        self._has_thought = self._has_thought or bool(thought)
        self.unsent.reasoning += thought


class MarkedReply(Reply):
    """A reply whose parts are found by their markers.

    transformers' response parser ends a call at a marker inside a JSON string, and gives it only once whole.
    """

    def __init__(
        self, detokenizer: Detokenizer, stops: Sequence[str], shape: ReplyShape, parser: CallParser | None
    ) -> None:
        super().__init__(detokenizer, stops)
        self._shape = shape
        self._parser = parser
        self._held = ""
        self._is_over = self._is_cut = False
        self._reading = self._reply(shape.thinking, shape.calling)

    def _read(self, text: str) -> None:
        self._held += text
        next(self._reading, None)

    def _release(self, is_cut: bool) -> None:
        self._is_over, self._is_cut = True, is_cut
        self._read("")

    def _reply(self, thinking: Thinking | None, calling: Calling | None) -> Waits[None]:
        if thinking and (self._shape.in_thought or (yield from self._skip(thinking.opening))):
            yield from self._thought(thinking)
        if calling and (yield from self._reaches_calls(calling)):
            self.unsent.text += self._stops.flush()
            yield from (self._tagged_calls if calling.syntax.tags else self._json_calls)(calling)
            return
        while True:
            self._emit_text(self._take())
            yield

    def _thought(self, thinking: Thinking) -> Waits[None]:
        self._emit_reasoning(self._take_until(thinking.closing))
        while not self._held.startswith(thinking.closing):
            yield
            self._emit_reasoning(self._take_until(thinking.closing))
        self._take(len(thinking.closing))
        yield from self._skip(thinking.gap)
        self._drop_if_cut_in(thinking.gap)
        # Where calls come first or not at all, more spaces make it text.
        if not self._shape.constraint and (self._shape.call_marker or not self._shape.calling):
            while not self._held.lstrip():
                yield
            self._held = self._held.lstrip()

    def _reaches_calls(self, calling: Calling) -> Waits[bool]:
        """Say whatever text may come before calls."""
        marker = self._shape.call_marker
        if not marker:
            is_call = calling.required or (yield from self._begins_with(calling.syntax.opening))
            self._drop_if_cut_in(calling.syntax.opening)
            return is_call
        while True:
            text = self._take_until(marker)
            calls_begin = self._held.startswith(marker)
            # Whitespace that only sets the calls apart is no text.
            said = text if self._is_over and not calls_begin else text.rstrip()
            self._emit_text(said)
            if calls_begin:
                return not self.is_stopped
            self._held = text[len(said) :] + self._held
            yield

    def _tagged_calls(self, calling: Calling) -> Waits[None]:
        """They are read together at the end. If they are malformed, the caller gets them as text."""
        assert self._parser
        while not self._is_over:
            yield
        if self._is_cut:
            return
        for index, (name, arguments) in enumerate(self._parser.parse(self._held, calling.functions)):
            self._call(ToolCallDelta(index, new_call_id(), name, arguments))
        if not self.has_calls:
            self.is_malformed = True
            self._emit_text(self._held)

    def _json_calls(self, calling: Calling) -> Waits[None]:
        index, lead = 0, calling.syntax.opening
        while lead:
            yield from self._take_past(lead)
            name = yield from self._take_past(calling.syntax.middle)
            yield from self._json_arguments(ToolCallDelta(index, new_call_id(), name))
            index, lead = index + 1, calling.syntax.between or ""

    def _json_arguments(self, piece: ToolCallDelta) -> Waits[None]:
        """Pass an object on as it is written, up to the brace that closes it."""
        depth, in_string, is_escaped = 0, False, False
        while True:
            for length, character in enumerate(self._held, 1):
                if is_escaped:
                    is_escaped = False
                elif character == '"':
                    in_string = not in_string
                elif in_string:
                    is_escaped = character == "\\"
                elif character in "{}":
                    depth += 1 if character == "{" else -1
                    if depth == 0:
                        return self._call(replace(piece, arguments=self._take(length)))
            if piece.id or self._held:
                self._call(replace(piece, arguments=self._take()))
            piece = ToolCallDelta(piece.index)
            yield

    def _call(self, piece: ToolCallDelta) -> None:
        self.unsent.calls.append(piece)
        self.has_calls = True

    def _begins_with(self, marker: str) -> Waits[bool]:
        while not self._is_over and marker.startswith(self._held) and marker != self._held:
            yield
        return self._held.startswith(marker)

    def _skip(self, marker: str) -> Waits[bool]:
        found = yield from self._begins_with(marker)
        self._held = self._held.removeprefix(marker)
        return found

    def _drop_if_cut_in(self, markup: str) -> None:
        if self._is_cut and markup.startswith(self._held):
            self._held = ""

    def _take(self, length: int | None = None) -> str:
        taken = self._held[:length]
        self._held = self._held[len(taken) :]
        return taken

    def _take_until(self, marker: str) -> str:
        """The held text up to the marker, or up to what may turn out to be the marker."""
        before = self._held.partition(marker)[0] if self._is_over else StopFilter([marker]).feed(self._held)
        return self._take(len(before))

    def _take_past(self, marker: str) -> Waits[str]:
        while marker not in self._held:
            yield
        before, _, self._held = self._held.partition(marker)
        return before


class ParsedReply(Reply):
    """A reply that no grammar holds, read by the model's own response parser."""

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str], parser: Any) -> None:
        super().__init__(detokenizer, stops)
        self._parser = parser
        self._has_text = False

    def feed(self, token: int) -> None:
        if self._parser is None:
            super().feed(token)
        else:
            self._follow(lambda: self._parser.feed([token]))

    def _release(self, is_cut: bool) -> None:
        if self._parser is not None:
            self._follow(lambda: self._parser.finalize()[1])

    def _follow(self, parse: Callable[[], list[dict[str, Any]]]) -> None:
        try:
            events = parse()
        except Exception:  # a malformed part, after which the rest is plain text
            self._parser = None
            return
        for event in events:
            text = event.get("text", "")
            if event["field"] in ("reasoning_content", "thinking"):
                self._emit_reasoning(text)
            elif text := text if self._has_text else text.lstrip():
                # No tool was offered, so even what looks like a call is text.
                self._emit_text(text)
                self._has_text = True
