"""A list of choices, each held to its usual tokens.

A grammar allows any spelling, so a model that wants to write "no" takes the token "n", and is then made to
say "negative". Here each label has one way to be written, and the labels' chances add up to 1.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from busload.workers.engines.generation.grammar.vocabulary import Vocabulary


@dataclass(slots=True)
class _Node:
    """The beginning of some choices."""

    following: dict[int, "_Node"] = field(default_factory=dict)  # by token
    is_choice: bool = False


@dataclass(slots=True)
class ChoiceState:
    """A place in the tree of the choices' tokens. It has the methods of `LLMatcher` that a `Matcher` uses."""

    _vocabulary: Vocabulary
    _node: _Node | None  # None after a token that no choice has

    @classmethod
    def start(cls, choices: Sequence[str], vocabulary: Vocabulary) -> Self:
        """It is in error if the vocabulary cannot spell one of them."""
        root = _Node()
        for choice in choices:
            time.sleep(0)  # or the engine would wait for the GIL at each of its operators
            node = root
            for token in vocabulary.spell(choice):
                if token in vocabulary.end_tokens:
                    return cls(vocabulary, None)
                node = node.following.setdefault(token, _Node())
            node.is_choice = True
        return cls(vocabulary, root)

    def deep_copy(self) -> Self:
        return replace(self)

    def is_error(self) -> bool:
        return self._node is None

    def is_accepting(self) -> bool:
        return self._node is not None and self._node.is_choice

    def is_stopped(self) -> bool:
        return self._node is None or not self._node.following

    def consume_tokens(self, tokens: list[int], /) -> None:
        for token in tokens:
            if self.is_accepting() and token in self._vocabulary.end_tokens:
                self._node = _Node(is_choice=True)
            else:
                self._node = self._node.following.get(token) if self._node else None

    def compute_ff_tokens(self) -> list[int]:
        allowed = self._allowed()
        return allowed if len(allowed) == 1 and not self.is_accepting() else []

    def compute_bitmask(self) -> bytes:
        bits = bytearray(4 * -(-self._vocabulary.tokenizer.vocab_size // 32))  # in words, as llguidance's
        for token in self._allowed():
            bits[token // 8] |= 1 << token % 8
        return bytes(bits)

    def _allowed(self) -> list[int]:
        ends = self._vocabulary.end_tokens if self.is_accepting() else []
        return [*self._node.following, *ends] if self._node else []
