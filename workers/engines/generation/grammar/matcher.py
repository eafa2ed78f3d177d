"""A compiled grammar, and where one answer stands in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

from llguidance import LLMatcher, LLParserLimits

from busload.workers.engines.generation.grammar.choices import ChoiceState
from busload.workers.engines.generation.grammar.vocabulary import Vocabulary

# llguidance's own words are never passed on, since they quote the answer.
CANNOT_FOLLOW = (
    "the model cannot follow this constraint: it is too complex, or needs what the model's vocabulary lacks"
)

_LIMITS = LLParserLimits(verbose_errors=False)
_FORCED_AT_ONCE = 256  # tokens, each of which the engine's thread must turn into text
_NO_FORCING = '%llguidance {"no_forcing": true}\n'

State = LLMatcher | ChoiceState


@dataclass(frozen=True, slots=True)
class Grammar:
    """Each answer compiles it anew. Copies of an `LLMatcher` share a lexer, and with it its limits."""

    start: Callable[[bool], State]  # given whether the state may force tokens
    end_tokens: Sequence[int]
    opening: list[int] = field(default_factory=list)  # forced tokens, with which every answer begins
    may_force: bool = True  # False if its opening is too long to force

    @classmethod
    def of_lark(cls, lark: str, vocabulary: Vocabulary) -> Self:
        def start(may_force: bool) -> LLMatcher:
            source = lark if may_force else _NO_FORCING + lark
            return LLMatcher(vocabulary.tokenizer, source, log_level=0, limits=_LIMITS)

        return cls(start, vocabulary.end_tokens)

    @classmethod
    def of_choices(cls, choices: Sequence[str], vocabulary: Vocabulary) -> Self:
        tree = ChoiceState.start(choices, vocabulary)
        return cls(lambda _: tree.deep_copy(), vocabulary.end_tokens)


class Matcher:
    """Follows one answer. What it allows and forces depends only on that answer's tokens."""

    def __init__(
        self, grammar: Grammar, tokens: Sequence[int], max_tokens: int, *, ignore_eos: bool = False
    ) -> None:
        """With `ignore_eos`, it allows an end token only where it allows nothing else."""
        self.tokens = list(tokens)  # the caller appends those that are sampled, and `advance` those forced
        self.is_complete = False  # whether the answer is valid, and nothing can follow it
        self.has_failed = False
        self.may_force = grammar.may_force
        self._grammar = grammar
        self._max_tokens = max_tokens
        self._ignore_eos = ignore_eos
        self._state: State | None = None
        self._consumed = 0
        self._mask: bytes | None = None  # what may follow the consumed tokens, once that is known
        self._has_guessed = False
        self._may_guess = True

    @property
    def is_behind(self) -> bool:
        """Whether it must `advance` before it can tell anything."""
        return not self.has_failed and (self._state is None or self._consumed < len(self.tokens))

    @property
    def must_replay(self) -> bool:
        return self._state is None and len(self.tokens) > len(self._grammar.opening)

    @property
    def knows_mask(self) -> bool:
        return self._mask is not None

    def advance(self, *, mask_first: bool = False) -> None:
        """Consume the new tokens, and append those that must follow, up to a choice or an end token.

        llguidance holds the GIL as it looks for forced tokens, unless a mask has found them first.
        """
        if (state := self._state) is None:
            state = self._state = self._grammar.start(self.may_force)
            self._consume(state, self.tokens[: len(self._grammar.opening)])
        for token in self.tokens[self._consumed :]:
            self._allowed(state)  # a mask renews the lexer's fuel, so a replay must compute each again
            self._consume(state, [token])
        most = min(self._max_tokens, len(self.tokens) + _FORCED_AT_ONCE)
        while (room := most - len(self.tokens)) > 0 and not self._is_at_an_end(state):
            if mask_first:
                self._allowed(state)
            if not (run := self._forced(state)[:room]):
                return  # an error in that mask counts once the mask is wanted
            self._consume(state, run)
            if run[0] in self._grammar.end_tokens and not state.is_accepting():
                self.has_failed = True  # the vocabulary cannot spell what is forced
                return
            if state.is_error():
                self._fall_back(was_forcing=True)
                return
            self.tokens += run
        if state.is_error():
            self._fall_back()
        elif state.is_accepting():
            self.is_complete = state.is_stopped()
        else:  # a grammar may name an end token, but the answer could not go on past it
            self.has_failed = self._is_at_an_end(state)

    def allowed_along(self, draft: Sequence[int]) -> list[bytes] | None:
        """A mask for the next token, and one to follow each of a draft's for as long as those are allowed.

        A mask has one bit for each token, from the lowest up. None if the matcher fails or falls behind.
        """
        assert self._state
        masks = [self._without_eos(self._allowed(self._state))]
        if self._state.is_error():
            self._fall_back()
            return None
        if draft and self._may_guess:
            self._has_guessed = True
            state = self._state.deep_copy()
            for token in draft:
                if not int.from_bytes(masks[-1][token // 8 : token // 8 + 1]) >> token % 8 & 1:
                    break
                state.consume_tokens([token])
                bits = state.compute_bitmask()
                if state.is_error():
                    break
                masks.append(self._without_eos(bits))
        return masks

    def _allowed(self, state: State) -> bytes:
        self._mask = self._mask or state.compute_bitmask()
        return self._mask

    def _consume(self, state: State, tokens: list[int]) -> None:
        state.consume_tokens(tokens)
        self._consumed += len(tokens)
        self._mask = None

    def _forced(self, state: State) -> list[int]:
        """An end token comes alone. After others, it marks where the vocabulary stopped spelling."""
        run = state.compute_ff_tokens()
        end = next((at for at, token in enumerate(run) if token in self._grammar.end_tokens), len(run))
        return run[: end or 1]

    def _is_at_an_end(self, state: State) -> bool:
        return state.is_stopped() or any(token in self._grammar.end_tokens for token in self.tokens[-1:])

    def _without_eos(self, bits: bytes) -> bytes:
        if not self._ignore_eos:
            return bits
        others = bytearray(bits)
        for token in self._grammar.end_tokens:
            others[token // 8] &= ~(1 << token % 8)
        return bytes(others) if others.count(0) < len(others) else bits

    def _fall_back(self, *, was_forcing: bool = False) -> None:
        """llguidance is at a limit. Begin again if the cause may be a guess, or a run too long to force."""
        if self._has_guessed:
            self._has_guessed = False
        elif was_forcing and self.may_force:
            self.may_force = False
        else:
            self.has_failed = True
        self._may_guess = False
        self._state, self._consumed, self._mask = None, 0, None
