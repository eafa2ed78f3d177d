"""Trying grammars on one model: each of them once, and on a thread that no other request waits for."""

import logging
import math
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache

from busload.errors import InvalidRequest
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.grammar.matcher import CANNOT_FOLLOW, Grammar, Matcher
from busload.workers.engines.generation.grammar.pacing import PacedGrammar, TimeBudget
from busload.workers.engines.generation.grammar.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_CACHE_SIZE = 64
_THREADS = 4

GrammarSpec = str | tuple[str, ...]  # a grammar in Lark, or choices


class GrammarCompiler:
    """It sets no limit of time or depth: a request's constraints were tried in another process before."""

    def __init__(self, checkpoint: ModelCheckpoint, vocabulary: Vocabulary | None = None) -> None:
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._submit = lru_cache(_CACHE_SIZE)(lambda *key: self._threads.submit(self._paced, *key))
        self._budget = TimeBudget()
        self.vocabulary: Vocabulary | None = None
        try:
            # Not on first use: it holds the GIL for up to seconds, which would stop every stream.
            self.vocabulary = vocabulary or Vocabulary(checkpoint)
        except ValueError as error:
            log.warning("%s cannot give structured output or call tools: %s", checkpoint.options.model, error)

    def compile(self, source: GrammarSpec, *, begins_text: bool, param: str) -> Future[PacedGrammar]:
        """Returns at once. The future fails with an `InvalidRequest`, which blames the parameter `param`.

        An answer `begins_text` if it is decoded with nothing before it.
        """
        if self.vocabulary is None:
            raise InvalidRequest("this model's tokenizer cannot be held to a constraint", param=param)
        drops_space = begins_text and self.vocabulary.drops_first_space
        with self._lock:  # or two requests that came together might both miss
            return self._submit(self.vocabulary, source, drops_space, param)

    def close(self) -> None:
        """A slow grammar's own thread ends once no answer refers to it."""
        self._threads.shutdown(cancel_futures=True)
        self._submit.cache_clear()
        self.vocabulary = None

    def _paced(
        self, vocabulary: Vocabulary, source: GrammarSpec, drops_space: bool, param: str
    ) -> PacedGrammar:
        began = time.thread_time()
        grammar = _compiled(vocabulary, source, drops_space, param)
        # A caller's own rules may be ambiguous, and then one mask can take far longer than any before it.
        seconds = math.inf if "%lark {" in source else time.thread_time() - began
        return PacedGrammar(grammar, self._budget, seconds)


def _compiled(vocabulary: Vocabulary, source: GrammarSpec, drops_space: bool, param: str) -> Grammar:
    """With `drops_space`, the model expects an answer to begin with a space, which decoding will drop."""
    if isinstance(source, tuple):
        choices = [f" {choice}" if drops_space else choice for choice in source]
        return _with_opening(Grammar.of_choices(choices, vocabulary), param)
    grammar = _with_opening(Grammar.of_lark(source, vocabulary), param)
    if not drops_space:
        return grammar
    state = grammar.start(True)
    state.consume_tokens(vocabulary.spaces)
    space = '" "?' if state.is_error() else '" "'  # a space of the text's own must not be the first
    spaced = f"start: {space} text\ntext: %lark {{\n{source}\n}}\n"
    return _with_opening(Grammar.of_lark(spaced, vocabulary), param)


def _with_opening(grammar: Grammar, param: str) -> Grammar:
    """Find a grammar's opening, and refuse one under which no answer would reach its first choice."""
    trial = Matcher(grammar, [], sys.maxsize)
    while trial.is_behind:
        trial.advance(mask_first=True)
        if not (trial.is_behind or trial.has_failed):
            trial.allowed_along(())
    if trial.has_failed:
        raise InvalidRequest(CANNOT_FOLLOW, param=param)
    opening = trial.tokens[:-1] if trial.is_complete else trial.tokens
    return replace(grammar, opening=opening, may_force=trial.may_force)
