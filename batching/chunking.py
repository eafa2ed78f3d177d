"""Where a long text is cut into chunks that a model reads whole.

The text's tokens only suggest how far a chunk may reach, since a piece of a text can have other tokens when
it stands alone. So each chunk is then counted as the model will see it, and shortened until it fits.
"""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

_CLOSERS = r"""["'”’»›)\]」』）】》*_]{0,4}+"""
_PARAGRAPH = r"\n(?:[^\S\n]*+\n)++|[\f\u2029]"
# Latin and Cyrillic, Greek, Arabic, Urdu, Devanagari, Armenian. Then the scripts that need no space after it.
_SPACED_STOP = rf"[.!?…\u037e؟۔।॥։]{_CLOSERS}\s++"
_BARE_STOP = rf"[。！？｡።။។།]++{_CLOSERS}\s*+"
_LOWER_CASE = "[a-zß-öø-ÿа-яα-ω]"

# Each kind of break, best first, and the share of a chunk's room that must be filled before it is taken.
_BREAKS = [
    (re.compile(_PARAGRAPH), 0.5),
    (re.compile(rf"{_SPACED_STOP}(?!{_LOWER_CASE})|{_BARE_STOP}"), 0.5),  # which passes over "e.g. this"
    (re.compile(rf"{_PARAGRAPH}|{_SPACED_STOP}|{_BARE_STOP}"), 0.15),
    (re.compile(r"\n"), 0.5),
    (re.compile(r"[,;:،؛]\s++|[，、；：]"), 0.75),
    (re.compile(r"[\s\u200b]++"), 0.5),
]
_SENTENCE_BREAK, _WORD_BREAK = _BREAKS[2][0], _BREAKS[-1][0]
_JOINER = "\u200d"
# Markdown's headings, with hashes or underlined, and the blank lines after them. A run of them is one match.
_HEADING = r"^ {0,3}+(?:#{1,6}+[ \t].*+|\S.*+\n {0,3}+(?:=++|--++)[^\S\n]*+$)"
_HEADINGS = re.compile(rf"(?:{_HEADING}(?:[^\S\n]*+\n)*+)++", re.MULTILINE)
_HEADING_CHARS = 256  # how far past a chunk's reach the rest of one is looked for

_USUAL_CHARS_PER_TOKEN = 4
# A text is read in blocks, and no chunk is longer than one. Only a run with hardly any tokens gets that far.
_BLOCK_CHARS_PER_TOKEN = 32
_LEAST_BLOCK_CHARS, _MOST_BLOCK_CHARS = 2**15, 2**18


class TokenCounter(Protocol):
    def token_starts(self, text: str) -> Sequence[int]:
        """Where each of a text's own tokens begins, in characters."""

    def count(self, text: str) -> int:
        """How many tokens the model reads for a text, with all that it adds."""


class Chunk(NamedTuple):
    start: int
    end: int
    text: str


class Splitter:
    """Cuts texts into chunks of at most `size` tokens, each of which repeats about `overlap` of the last.

    Every character is in a chunk, and the spaces at a cut go with the chunk before it. A chunk is over the
    size only if it is one character. With `by_headings`, a section that is cut off begins with its heading.
    """

    def __init__(self, counter: TokenCounter, size: int, overlap: int, *, by_headings: bool = True) -> None:
        self._counter = counter
        self._size = size
        self._overlap = overlap
        self._by_headings = by_headings
        self.added = counter.count("")  # the special tokens and the prompt
        self.room = size - self.added
        self._block = min(max(_BLOCK_CHARS_PER_TOKEN * size, _LEAST_BLOCK_CHARS), _MOST_BLOCK_CHARS)

    def split(self, pieces: Iterable[str]) -> Iterator[Chunk]:
        """The chunks of the text that these pieces make. It holds three blocks of the text at most."""
        blocks = (
            piece[at : at + self._block] for piece in pieces for at in range(0, len(piece), self._block)
        )
        window = ""  # the text from `offset` on
        offset = covered = 0  # `covered` is how much of the window the chunks so far hold
        upcoming = next(blocks, "")
        while upcoming:
            window += upcoming
            upcoming = next(blocks, "")
            if not upcoming and self._is_one_chunk(window):
                yield Chunk(offset, offset + len(window), window)
                return
            tokens = self._counter.token_starts(window)
            start = 0
            while covered < len(window):
                reach = self._reach(window, tokens, start)
                if reach == len(window) and upcoming:
                    break
                start, end = self._fitted(window, start, covered, reach)
                yield Chunk(offset + start, offset + end, window[start:end])
                start, covered = self._next_start(window, tokens, start, end), end
            window, offset, covered = window[start:], offset + start, covered - start

    def _is_one_chunk(self, text: str) -> bool:
        """A short cut for short texts, which are then tokenised only once."""
        is_short = len(text) <= min(_USUAL_CHARS_PER_TOKEN * self.room, self._block)
        return is_short and self._counter.count(text) <= self._size

    def _reach(self, text: str, tokens: Sequence[int], start: int) -> int:
        """How far a chunk from `start` could go, by the tokens of the text around it."""
        first_left_out = bisect_left(tokens, start) + self.room
        reach = tokens[first_left_out] if first_left_out < len(tokens) else len(text)
        return min(reach, start + self._block)

    def _fitted(self, text: str, start: int, covered: int, reach: int) -> tuple[int, int]:
        """A chunk that fits and ends past `covered`. It gives up its overlap if nothing else helps."""
        while True:
            end = self._end(text, covered, max(reach, covered + 1))
            tokens = self._counter.count(text[start:end])
            if tokens <= self._size or end - start == 1:
                return start, end
            if end > covered + 1:
                reach = start + (end - start) * self.room // (tokens - self.added)
            else:
                start, reach = covered, min(len(text), covered + min(self.room, self._block))

    def _end(self, text: str, covered: int, reach: int) -> int:
        """Before the last heading in reach, or else at the best break past the chunk's own heading."""
        if reach == len(text):
            return reach
        runs = _HEADINGS.finditer(text, covered, reach + _HEADING_CHARS) if self._by_headings else ()
        for run in reversed([run for run in runs if run.start() <= reach]):
            if text[covered : run.start()].strip():
                return run.start()
            if run.end() < reach:
                return _best_end(text, run.end(), reach)
        return _best_end(text, covered, reach)

    def _next_start(self, text: str, tokens: Sequence[int], start: int, end: int) -> int:
        if self._by_headings and _HEADINGS.match(text, end):
            return end  # a section repeats nothing of the one before
        after = bisect_left(tokens, end)
        first_repeated = max(after - self._overlap, bisect_left(tokens, start + 1))
        if first_repeated >= after:
            return end
        return _best_start(text, min(max(tokens[first_repeated], start + 1), end), end)


def _best_end(text: str, covered: int, reach: int) -> int:
    for pattern, share in _BREAKS:
        ends = [
            found.end() for found in pattern.finditer(text, covered + int(share * (reach - covered)), reach)
        ]
        if ends:
            return ends[-1]
    return next((at for at in range(reach, covered, -1) if not _is_inside_letter(text, at)), reach)


def _best_start(text: str, earliest: int, end: int) -> int:
    """The start of a sentence, if that keeps half of the overlap, and else that of a word."""
    for pattern, latest in ((_SENTENCE_BREAK, (earliest + end) // 2), (_WORD_BREAK, end - 1)):
        # From a little earlier, to find a break that ends just there.
        for found in pattern.finditer(text, max(0, earliest - 8), end):
            if earliest <= found.end() <= latest:
                return found.end()
    return next((at for at in range(earliest, end) if not _is_inside_letter(text, at)), end)


def _is_inside_letter(text: str, at: int) -> bool:
    """Whether a cut here would part a letter from its accent, or the halves of a joined emoji."""
    return unicodedata.category(text[at]).startswith("M") or _JOINER in text[at - 1 : at + 1]
