"""Cut a long text down to the part that can reach the model, without changing any token that does.

A text cannot be cut just anywhere: the tokens near a cut differ from those of the whole text, and how far
that spreads depends on the text. It stops at a *seam*, which is a place that no token could span: the end of
one of the tokenizer's words, or the gap between two characters that no token has side by side. So a window of
the text is tokenised, and it stands for the whole only if there are seams between the cut and the tokens that
are kept. Where there are none, as in a run of a million spaces or letters, the text is read whole.
"""

import copy
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Self, TypeVar

from tokenizers import Encoding, Tokenizer, models

TextOrPair = tuple[str, ...]
_Row = TypeVar("_Row", str, list[int])

_SPARE_TOKENS = 16  # kept beyond the limit, since a template may merge a few with its own
_CHARS_PER_TOKEN = 6  # in the first window; prose has four or five
_GROWTH = 4
# A pre-tokenizer may look into the next word before it ends one, so the seams nearest a cut are not trusted.
_SEAMS = 5
_SEARCHED_TOKENS = 2048
_PIECE_CHARS, _OVERLAP_CHARS = 2**15, 2**10


def rust_tokenizer(tokenizer: Any) -> Tokenizer:
    rust = getattr(tokenizer, "backend_tokenizer", tokenizer)  # a static embedding holds the bare one
    if not isinstance(rust, Tokenizer):
        raise NotImplementedError("its tokenizer is not a fast one")
    return rust


def private_copy(tokenizer: Any) -> Tokenizer:
    """A transformers tokenizer's Rust half, with settings that never change, so that threads can share it."""
    rust = Tokenizer.from_str(rust_tokenizer(tokenizer).to_str())
    rust.no_padding()
    rust.no_truncation()
    rust.encode_special_tokens = getattr(tokenizer, "split_special_tokens", False)
    return rust


class Clipper:
    """Shortens texts and pairs from the end that a tokenizer drops. Safe to use from any thread."""

    def __init__(self, tokenizer: Any, limit: int) -> None:
        self.rust = private_copy(tokenizer)
        self._wanted = limit + _SPARE_TOKENS
        # Clipping tokenises a window twice, so it only pays when at least half of the text goes.
        self.shortest = 2 * _CHARS_PER_TOKEN * self._wanted
        self._keeps_end = tokenizer.truncation_side == "left"
        added = self.rust.get_added_tokens_decoder()
        self._margin = max([64, *(len(token.content) for token in added.values())])
        self._added_words = {number for number, token in added.items() if not token.special}
        self._neighbours = _neighbours(self.rust)

    def keeping(self, *, end: bool) -> Self:
        """One that keeps a text's end, or else its start."""
        other = copy.copy(self)
        other._keeps_end = end
        return other

    def first_tokens(self, text: str, count: int) -> str:
        """The start of a text, as far as its first `count` tokens go."""
        encoding = self._encode(text[: self.keeping(end=False)._reach("", text, count)])
        if len(encoding) <= count:
            return text
        last, following = encoding.offsets[count - 1 : count + 1]
        # They overlap if they share a character's bytes.
        return text[: max(min(last[1], following[0]), 1)]

    def clip(self, sources: Sequence[TextOrPair], prompt: str) -> Sequence[TextOrPair]:
        """Sources that truncate to the same tokens as these. `prompt` will go before each first text."""
        if all(len(text) < self.shortest for source in sources for text in source):
            return sources
        # A query comes with each of its documents, and is read only once.
        reach, length, count = cache(self._reach), cache(self._length), cache(self._count)

        def shorten(prefix: str, text: str, wanted: int) -> str:
            return self._end(text, reach(prefix, text, wanted))

        def clip_one(source: TextOrPair) -> TextOrPair:
            prefixes = (prompt, "")
            texts = [
                shorten(prefix, text, self._wanted) for prefix, text in zip(prefixes, source, strict=False)
            ]
            if len(texts) == 1 or tuple(texts) == source:
                return tuple(texts)
            # When both of a pair are cut, the longer gets the odd token, so it has to stay the longer.
            lengths = [length(prompt + texts[0]), length(texts[1])]
            if min(lengths) < self._wanted:
                return tuple(texts)
            longer = _longer(prompt + source[0], source[1], count)
            if lengths[longer] <= lengths[1 - longer]:
                texts[longer] = shorten(prefixes[longer], source[longer], lengths[1 - longer] + 1)
                lengths[longer] = length(prefixes[longer] + texts[longer])
            return tuple(texts) if (lengths[0] > lengths[1]) == (longer == 0) else source

        return [clip_one(source) for source in sources]

    def _reach(self, prefix: str, text: str, wanted: int) -> int:
        """How many characters, from the end that is kept, decide the `wanted` tokens at that end."""
        chars = _CHARS_PER_TOKEN * wanted
        while 2 * chars <= len(text):
            window = prefix + self._end(text, chars)
            encoding = self._encode(window)
            spare = len(encoding) - wanted
            beyond = range(spare, 0, -1) if self._keeps_end else range(wanted, len(encoding))
            if self._has_seams(window, encoding, beyond[:_SEARCHED_TOKENS], start_is_cut=self._keeps_end):
                return chars
            if spare > _SEARCHED_TOKENS:
                break
            chars *= _GROWTH
        return self._reach_from_whole(prefix, text, wanted) if len(text) > _PIECE_CHARS else len(text)

    def _reach_from_whole(self, prefix: str, text: str, wanted: int) -> int:
        """The same without seams: tokenise it all, cut between two tokens, and compare.

        What follows then has few tokens to deal with. That matters for a pair, which the model's own
        tokenizer truncates at a cost that grows with the product of their lengths.
        """
        whole = self._encode(prefix + text)
        kept = wanted + _SPARE_TOKENS
        if len(whole) <= kept:
            return len(text)
        span: Any = whole.token_to_chars(len(whole) - kept if self._keeps_end else kept)
        at = span[0] - len(prefix)
        chars = len(text) - at if self._keeps_end else at
        ids = self._encode(prefix + self._end(text, chars)).ids
        return chars if at > 0 and self._end(ids, wanted) == self._end(whole.ids, wanted) else len(text)

    def _end(self, whole: _Row, size: int) -> _Row:
        """So much of a text or of its tokens, from the end that is kept."""
        return whole[-size:] if self._keeps_end else whole[:size]

    def _count(self, text: str, enough: float = float("inf")) -> int:
        """A text's length in tokens, or some number past `enough`. It is read in pieces, to save memory.

        Two pieces overlap around a seam, and what each gets wrong at its cut is just what the overlap, taken
        by itself, gets wrong there too. So taking off the overlap's tokens leaves the exact count.
        """
        total = start = 0
        for cut in range(_PIECE_CHARS, len(text) - _OVERLAP_CHARS, _PIECE_CHARS):
            encoding = self._encode(overlap := text[cut : cut + _OVERLAP_CHARS])
            if self._has_seams(overlap, encoding, range(1, len(encoding)), start_is_cut=True):
                total += self._length(text[start : cut + _OVERLAP_CHARS]) - len(encoding)
                start = cut
                if total > enough:
                    return total
        return total + self._length(text[start:])

    def _has_seams(self, window: str, encoding: Encoding, tokens: range, *, start_is_cut: bool) -> bool:
        """Whether there are enough seams just before these tokens."""
        ids, words, offsets, spellings = encoding.ids, encoding.word_ids, encoding.offsets, encoding.tokens
        # Unigram breaks ties by sums that run from a word's start, so it must see that start.
        splits_words = self._neighbours and not (start_is_cut and isinstance(self.rust.model, models.Unigram))
        seams = set()
        for token in tokens:
            at = offsets[token - 1][1]
            if not self._margin <= at <= min(len(window) - self._margin, offsets[token][0]):
                continue
            gap = spellings[token - 1][-1:] + spellings[token][:1]
            if words[token - 1] == words[token] and not (splits_words and gap not in self._neighbours):
                continue
            in_run = _in_run(window[at - 1], window[at], start_is_cut=start_is_cut)
            if not in_run and self._added_words.isdisjoint(ids[token - 1 : token + 1]):
                seams.add(at)
                if len(seams) == _SEAMS:
                    return True
        return False

    def _encode(self, text: str) -> Encoding:
        # Unlike `encode`, this lets go of the GIL.
        encoding: Encoding = self.rust.encode_batch([text], add_special_tokens=False)[0]
        return encoding

    def _length(self, text: str) -> int:
        return len(self.rust.encode_batch_fast([text], add_special_tokens=False)[0])


def _neighbours(rust: Tokenizer) -> frozenset[str]:
    """Every two characters that some token has side by side; nothing, if words can only be taken whole."""
    model = rust.model
    marks_words = isinstance(model, models.BPE) and (
        model.continuing_subword_prefix or model.end_of_word_suffix
    )
    if marks_words or not isinstance(model, models.BPE | models.Unigram):
        return frozenset()
    return frozenset(token[at : at + 2] for token in rust.get_vocab() for at in range(len(token) - 1))


def _in_run(before: str, after: str, *, start_is_cut: bool) -> bool:
    """Whether a gap lies in a run that tokenizers treat as a whole, however long it is.

    Spaces are merged or stripped, combining marks are sorted, and digits are grouped from the first one on.
    """
    is_mark = unicodedata.category(after).startswith("M")
    return before.isspace() or is_mark or (start_is_cut and before.isnumeric() and after.isnumeric())


def _longer(first: str, second: str, count: Callable[..., int]) -> int:
    """Which text has more tokens, 0 or 1; in a tie, 1. One is read only as far as the other goes."""
    if len(first) <= len(second):
        return int(count(second, count(first)) >= count(first))
    return int(count(first, count(second)) <= count(second))
