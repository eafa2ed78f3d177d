"""Guesses at an answer's next tokens, copied from what followed the same tokens earlier."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

Draft = tuple[int, ...]
Guess = tuple[int, float]  # a token, and the chance that it and all the guesses before it are right

_NGRAMS = (3, 2)  # the lengths that are looked up. One token alone is too poor a clue
# The chance that a match goes on, for matches of at least so many tokens, until an answer shows its own.
_USUAL_CHANCES = {2: 0.35, 3: 0.5, 4: 0.65, 6: 0.75, 8: 0.85, 16: 0.9}
_USUAL_WEIGHT = 4  # in guesses
_DECAY = 0.95  # of a guess's weight, with each later one
_LEAST_CHANCE = 0.15  # even where rows are nearly free, the host's work on them is not


@dataclass(slots=True)
class _HitRate:
    """How an answer's recent guesses have fared, after matches of one length."""

    usual: float
    right: float = 0.0
    made: float = 0.0

    @property
    def chance(self) -> float:
        return (self.right + _USUAL_WEIGHT * self.usual) / (self.made + _USUAL_WEIGHT)

    def add(self, is_right: bool) -> None:
        self.right = self.right * _DECAY + is_right
        self.made = self.made * _DECAY + 1


class Drafter:
    """Guesses one answer's tokens. It reads each token once, and none until it is asked for a guess.

    It scores the guess that it would have made for every token, so it learns with no help from the model.
    """

    def __init__(self, tokens: list[int], prompt_length: int, max_length: int) -> None:
        self._tokens = tokens  # the sequence's own list, which grows
        self._prompt_length = prompt_length
        self._max_length = max_length
        self._read = 0
        self._follower: dict[tuple[int, ...], int] = {}  # where the token after an n-gram's latest use is
        self._source = 0  # where the next token would be copied from
        self._matched = 0  # how many tokens before that place equal the latest ones
        self._hit_rates = {length: _HitRate(chance) for length, chance in _USUAL_CHANCES.items()}

    def guesses(self) -> Iterator[Guess]:
        """The next tokens, for as long as they are likely enough."""
        self._catch_up()
        if not self._matched:
            return
        tokens, chance = self._tokens, 1.0
        period = len(tokens) - self._source  # a copy that reaches the end goes on from its own start
        # The answer's last token is never drafted: the row before it yields it anyway.
        for ahead in range(self._max_length - 1 - len(tokens)):
            chance *= self._hit_rate(self._matched + ahead).chance
            if chance < _LEAST_CHANCE:
                return
            yield tokens[self._source + ahead % period], chance

    def _hit_rate(self, matched: int) -> _HitRate:
        return next(self._hit_rates[length] for length in reversed(self._hit_rates) if length <= matched)

    def _catch_up(self) -> None:
        tokens = self._tokens
        if not self._read:
            self._read = self._prompt_length
            for size in _NGRAMS:
                ngrams = zip(*(tokens[at : self._read - 1] for at in range(size)), strict=False)
                self._follower.update(zip(ngrams, count(size)))
            self._look_up()
        while self._read < len(tokens):
            if self._matched:
                is_right = tokens[self._source] == tokens[self._read]
                self._hit_rate(self._matched).add(is_right)
                self._matched = self._matched + 1 if is_right else 0
                self._source += 1
            self._read += 1
            self._look_up()

    def _look_up(self) -> None:
        """Index the n-grams that end with the token just read, and move to a longer match if there is one."""
        end = self._read
        for size in _NGRAMS:
            if size <= end:
                ngram = tuple(self._tokens[end - size : end])
                if size > self._matched and ngram in self._follower:
                    self._source, self._matched = self._follower[ngram], size
                self._follower[ngram] = end
