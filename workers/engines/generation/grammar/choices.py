"""A list of choices, each held to its usual tokens.

A grammar allows any spelling, so a model that wants to write "no" takes the token "n", and is then made to
say "negative". Here each label has one way to be written, and the labels' chances add up to 1.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from busload.workers.engines.generation.grammar.vocabulary import Vocabulary

Tree = dict[int, "Tree"]  # what may follow each token; empty after one that no choice has


@dataclass(slots=True)
class ChoiceState:
    """A place in the tree of the choices' tokens. It has the methods of `LLMatcher` that a `Matcher` uses."""

    _vocabulary: Vocabulary
    _tree: Tree

    @classmethod
    def start(cls, choices: Sequence[str], vocabulary: Vocabulary) -> Self:
        """It is in error if the vocabulary cannot spell one of them."""
        root: Tree = {}
        ended: Tree = {}
        ended |= dict.fromkeys(vocabulary.end_tokens, ended)
        for choice in choices:
            time.sleep(0)  # or the engine would wait for the GIL at each of its operators
            tree = root
            for token in vocabulary.spell(choice):
                if token in vocabulary.end_tokens:
                    return cls(vocabulary, {})
                tree = tree.setdefault(token, {})
            tree |= ended
        return cls(vocabulary, root)

    def deep_copy(self) -> Self:
        return replace(self)

    def is_error(self) -> bool:
        return not self._tree

    def is_accepting(self) -> bool:
        return self._vocabulary.end_tokens[0] in self._tree

    def is_stopped(self) -> bool:
        return all(token in self._vocabulary.end_tokens for token in self._tree)

    def consume_tokens(self, tokens: list[int], /) -> None:
        for token in tokens:
            self._tree = self._tree.get(token, {})

    def compute_ff_tokens(self) -> list[int]:
        return list(self._tree) if len(self._tree) == 1 and not self.is_accepting() else []

    def compute_bitmask(self) -> bytes:
        bits = bytearray(4 * -(-self._vocabulary.tokenizer.vocab_size // 32))  # in words, as llguidance's
        for token in self._tree:
            bits[token // 8] |= 1 << token % 8
        return bytes(bits)
