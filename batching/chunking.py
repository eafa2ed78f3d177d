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
_HASHED = r"^ {0,3}+#{1,6}+[ \t].*+"
# Markdown's underlines, and reStructuredText's, which may also stand above the title.
_UNDERLINE = r" {0,3}+(?:=++|--++|~{4,}+|\^{4,}+|\*{4,}+|#{4,}+|\"{4,}+)[^\S\n]*+$"
_UNDERLINED = rf"^(?:{_UNDERLINE}\n)? {{0,3}}+\S.*+\n{_UNDERLINE}"
_TAGGED = r"<[hH][1-6]\b(?s:.{0,512}?)</[hH][1-6]>\s*+"
# A run of headings, with the blank lines after them, is one match.
_HEADINGS = re.compile(rf"(?:(?:{_HASHED}|{_UNDERLINED}|{_TAGGED})(?:[^\S\n]*+\n)*+)++", re.MULTILINE)
_FENCE = re.compile(r"^[ \t]*+(?:`{3,}+[^`\n]*+|~~~[^~\n]*+)$", re.MULTILINE)  # around Markdown's code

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


class _Outline:
    """Where a text's headings are. A line of fenced code is none, though it may look like one."""

    def __init__(self, text: str, *, begins_in_code: bool) -> None:
        self._begins_in_code = begins_in_code
        self._fences = [fence.start() for fence in _FENCE.finditer(text)]
        self._runs = [run.span() for run in _HEADINGS.finditer(text) if not self.is_in_code(run.start())]

    def is_in_code(self, at: int) -> bool:
        return (self._begins_in_code + bisect_left(self._fences, at)) % 2 == 1

    def headings(self, first: int, last: int) -> list[tuple[int, int]]:
        """The spans of those that begin from `first` to `last`."""
        return self._runs[bisect_left(self._runs, (first,)) : bisect_left(self._runs, (last + 1,))]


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
        in_code = False
        upcoming = next(blocks, "")
        while upcoming:
            window += upcoming
            upcoming = next(blocks, "")
            if not upcoming and self._is_one_chunk(window):
                yield Chunk(offset, offset + len(window), window)
                return
            tokens = self._counter.token_starts(window)
            outline = _Outline(window if self._by_headings else "", begins_in_code=in_code)
            start = 0
            while covered < len(window):
                reach = self._reach(window, tokens, start)
                if reach == len(window) and upcoming:
                    break
                start, end = self._fitted(window, outline, start, covered, reach)
                yield Chunk(offset + start, offset + end, window[start:end])
                # A section repeats nothing of the one before.
                start = end if outline.headings(end, end) else self._next_start(window, tokens, start, end)
                covered = end
            in_code = outline.is_in_code(start)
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

    def _fitted(self, text: str, outline: _Outline, start: int, covered: int, reach: int) -> tuple[int, int]:
        """A chunk that fits and ends past `covered`. It gives up its overlap if nothing else helps."""
        while True:
            end = _end(text, outline, covered, max(reach, covered + 1))
            tokens = self._counter.count(text[start:end])
            if tokens <= self._size or end - start == 1:
                return start, end
            if end > covered + 1:
                reach = start + (end - start) * self.room // (tokens - self.added)
            else:
                start, reach = covered, min(len(text), covered + min(self.room, self._block))

    def _next_start(self, text: str, tokens: Sequence[int], start: int, end: int) -> int:
        after = bisect_left(tokens, end)
        first_repeated = max(after - self._overlap, bisect_left(tokens, start + 1))
        if first_repeated >= after:
            return end
        return _best_start(text, min(max(tokens[first_repeated], start + 1), end), end)


def _end(text: str, outline: _Outline, covered: int, reach: int) -> int:
    """Before the last heading in reach, or else at the best break past the chunk's own heading."""
    if reach == len(text):
        return reach
    for start, end in reversed(outline.headings(covered, reach)):
        if text[covered:start].strip():
            return start
        if end < reach:
            return _best_end(text, end, reach)
    return _best_end(text, covered, reach)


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
