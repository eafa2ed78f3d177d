"""A compiled grammar, and where one answer stands in it."""

from collections.abc import Callable, Sequence
from typing import Self

from llguidance import LLMatcher, LLParserLimits

from busload.workers.engines.generation.grammar.choices import ChoiceState
from busload.workers.engines.generation.grammar.vocabulary import Vocabulary

# llguidance's own words are never passed on, since they quote the answer.
CANNOT_FOLLOW = (
    "the model cannot follow this constraint: it is too complex, or needs what the model's vocabulary lacks"
)

_LIMITS = LLParserLimits(verbose_errors=False)


class Grammar:
    """Its answers share one lexer, which learns as they go. One that takes it past its limits spoils it."""

    def __init__(self, compile_: Callable[[], LLMatcher | ChoiceState], vocabulary: Vocabulary) -> None:
        self.compile_again = compile_
        self.vocabulary = vocabulary
        self.is_spoiled = False
        self._start = compile_()

    @classmethod
    def of_lark(cls, lark: str, vocabulary: Vocabulary) -> Self:
        return cls(lambda: LLMatcher(vocabulary.tokenizer, lark, log_level=0, limits=_LIMITS), vocabulary)

    @classmethod
    def of_choices(cls, choices: Sequence[str], vocabulary: Vocabulary) -> Self:
        return cls(lambda: ChoiceState.start(choices, vocabulary), vocabulary)

    def start(self) -> LLMatcher | ChoiceState:
        return self._start.deep_copy()


class Matcher:
    """Follows one answer's tokens. Once it `has_failed`, it allows no token and forces none."""

    def __init__(self, grammar: Grammar, *, prolong: bool = False) -> None:
        """With `prolong`, it allows an end token only where it allows nothing else."""
        self.has_failed = False
        self._grammar = grammar
        self._state = grammar.start()
        self._is_shared = True
        self._prolong = prolong
        self._end_tokens = grammar.vocabulary.end_tokens
        self._tokens: list[int] = []

    @property
    def is_complete(self) -> bool:
        """Whether the answer is valid, and nothing can follow it."""
        return self._state.is_stopped() and self._state.is_accepting()

    def accept(self, tokens: Sequence[int]) -> None:
        self._tokens += tokens
        self._state.consume_tokens(list(tokens))
        self._recover()
        # A grammar may name an end token, but the answer could not go on past it.
        if tokens and tokens[-1] in self._end_tokens and not self._state.is_accepting():
            self.has_failed = True

    def force(self, most: int) -> list[int]:
        """Accept and return the tokens that must come next, up to a choice or an end token."""
        forced: list[int] = []
        while len(forced) < most and not (self.has_failed or self._state.is_stopped()):
            run = self._state.compute_ff_tokens()[: most - len(forced)]
            if self._recover():
                continue
            if not run:
                break
            ends = (at for at, token in enumerate(run, 1) if token in self._end_tokens)
            self.accept(run := run[: next(ends, None)])
            forced += [] if self.has_failed else run
        return forced

    def allowed(self) -> bytes:
        """One bit for each token, from the lowest up, which is set if the token may come next."""
        bits = self._state.compute_bitmask()
        if self._recover():
            bits = self._state.compute_bitmask()
            self._recover()
        if self.has_failed:  # llguidance would allow the end tokens
            return bytes(len(bits))
        return self._prolonged(bits)

    def allowed_along(self, draft: Sequence[int]) -> list[bytes]:
        """What is `allowed` now, and after each token of a draft. Past one that is not, nothing is."""
        masks = [self.allowed()]
        # Guesses grow the lexer too. An answer that has one to itself has no second chance if it fills.
        if draft and self._is_shared:
            state = self._state.deep_copy()
            for token in draft:
                if not int.from_bytes(masks[-1][token // 8 : token // 8 + 1]) >> token % 8 & 1:
                    break
                state.consume_tokens([token])
                bits = state.compute_bitmask()
                if state.is_error():
                    break
                masks.append(self._prolonged(bits))
        return masks + [bytes(len(masks[0]))] * (1 + len(draft) - len(masks))

    def _prolonged(self, bits: bytes) -> bytes:
        if not self._prolong:
            return bits
        others = bytearray(bits)
        for token in self._end_tokens:
            others[token // 8] &= ~(1 << token % 8)
        return bytes(others) if others.count(0) < len(others) else bits

    def _recover(self) -> bool:
        """If another answer may have caused an error, begin again alone. Returns whether it has."""
        if not self._state.is_error():
            return False
        if self._is_shared and _fails_at_once(self._grammar):
            self._grammar.is_spoiled = True
            self._is_shared = False
            self._state = self._grammar.compile_again()
            self._state.consume_tokens(self._tokens)
        self.has_failed = self._state.is_error()
        return not self.has_failed


def _fails_at_once(grammar: Grammar) -> bool:
    """Whether an answer that has no tokens yet would fail too."""
    state = grammar.start()
    state.consume_tokens(state.compute_ff_tokens())
    state.compute_bitmask()
    return state.is_error()
