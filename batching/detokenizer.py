"""Tokens to text, one at a time, such that the pieces join into the text of all the tokens."""

from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]

_BROKEN = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Decodes each token together with the ones just before it.

    A token has no text of its own: it may be part of a character, and its leading space may depend on
    whether anything precedes it. `context` is what precedes the first.
    """

    def __init__(self, decode: Decode, context: Sequence[int] = ()) -> None:
        self._decode = decode
        self._tokens = list(context)
        self._settled = len(context)  # tokens whose text is all released
        self._released = len(decode(self._tokens)) if context else 0  # characters

    def feed(self, token: int) -> str:
        self._tokens.append(token)
        text = self._decode(self._tokens)
        whole = text.rstrip(_BROKEN)
        new = whole[self._released :]
        if new and whole == text:
            del self._tokens[: self._settled]
            self._settled = len(self._tokens)
            self._released = len(self._decode(self._tokens))
        else:
            self._released += len(new)
        return new

    def flush(self) -> str:
        """At the end of the answer, a character that was never completed."""
        rest = self._decode(self._tokens)[self._released :]
        self._released += len(rest)
        return rest
