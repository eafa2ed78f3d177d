"""From tokens to text that may be sent: whole characters only, and no part of a stop string."""

from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]

BROKEN = "\N{REPLACEMENT CHARACTER}"
_MOST_KEPT = 3  # tokens. To drop the older ones takes a second call of the tokenizer


class Detokenizer:
    """Turns tokens into text one at a time, such that the pieces join into the text of all the tokens.

    A token has no text of its own: it may be part of a character, and its leading space may depend on
    whether anything precedes it. So it is decoded with those just before it; `context` precedes the first.
    tokenizers' `DecodeStream` cannot flush, so an answer cut inside a character would lose its last text.
    """

    def __init__(self, decode: Decode, context: Sequence[int] = ()) -> None:
        self._decode = decode
        self._tokens = list(context)
        self._settled = len(context)  # tokens whose text is all released
        self._released = len(decode(self._tokens)) if context else 0  # characters

    def feed(self, token: int) -> str:
        self._tokens.append(token)
        text = self._decode(self._tokens)
        whole = text.rstrip(BROKEN)
        new = whole[self._released :]
        self._released += len(new)
        if new and whole == text:
            if len(self._tokens) > _MOST_KEPT:
                del self._tokens[: self._settled]
                self._released = len(self._decode(self._tokens))
            self._settled = len(self._tokens)
        return new

    def flush(self) -> str:
        """At the end of the answer, a character that was never completed."""
        rest = self._decode(self._tokens)[self._released :]
        self._released += len(rest)
        return rest


class StopFilter:
    """Ends a stream of text at its first stop string, and holds back whatever might begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self._held = ""

    def feed(self, text: str) -> str:
        """The text that is now known to come before any stop string."""
        if self.stopped:
            return ""
        if not self._stops:
            return text
        text = self._held + text
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped = True
            self._held = ""
            return text[: min(found)]
        tails = range(max(len(text) - self._longest + 1, 0), len(text))
        cut = next((at for at in tails if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """At the end of the stream, what was held is a false start."""
        held, self._held = self._held, ""
        return held
