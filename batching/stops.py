"""Stop strings in a stream of text: no part of one is ever released."""

from collections.abc import Sequence


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self._held = ""

    def feed(self, text: str) -> str:
        """The text that is now known to come before any stop string."""
        if self.stopped:
            return ""
        text = self._held + text
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        tails = range(max(len(text) - self._longest + 1, 0), len(text))
        cut = next((at for at in tails if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """At the end of the stream, what was held is a false start."""
        held, self._held = self._held, ""
        return held
