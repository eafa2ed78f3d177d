"""One answer as it grows: its tokens, the text that may be sent, and why it ends."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from busload.batching.scheduler.drafter import Draft
from busload.batching.text_stream import BROKEN, Detokenizer
from busload.errors import ItemError
from busload.workers.engines.failures import is_out_of_memory
from busload.workers.engines.generation.chat.reply import Reply, Unsent
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.grammar.matcher import CANNOT_FOLLOW, Matcher
from busload.workers.engines.generation.grammar.pacing import PacedGrammar, PacedMatcher
from busload.workers.engines.generation.prompts import Prompt
from busload.workers.engines.protocol import Delta, SavedProgress

log = logging.getLogger(__name__)

_CONTEXT_TOKENS = 4  # enough for the longest character
LOWEST_LOGPROB = -9999.0  # JSON has no infinity

TokenLogprobs = list[tuple[int, float]]  # the sampled token first, and then the top ones


class SampledToken(NamedTuple):
    token: int
    logprobs: TokenLogprobs | None = None


def text_context(prompt: Prompt, checkpoint: ModelCheckpoint) -> list[int]:
    """The tokens that an answer is decoded after. There are none if it begins a text of its own."""
    continues_text = prompt.body.prompt is not None and not checkpoint.has_encoder
    if not continues_text:
        return []
    # SentencePiece gives up on a whole run of bytes, the answer's included, that begins inside a character.
    tails = [list(prompt.tokens[-length:]) for length in range(_CONTEXT_TOKENS, 2 * _CONTEXT_TOKENS)]
    return next((tail for tail in tails if not checkpoint.decode(tail).startswith(BROKEN)), tails[0])


def _reader(prompt: Prompt, checkpoint: ModelCheckpoint, progress: SavedProgress) -> Reply:
    if prompt.shape and not _began_as_plain_text(prompt, checkpoint, progress):
        return checkpoint.chat.reader(prompt.shape, prompt.body, prompt.tokens)
    return Reply(Detokenizer(checkpoint.decode, text_context(prompt, checkpoint)), prompt.body.stop)


def _began_as_plain_text(prompt: Prompt, checkpoint: ModelCheckpoint, progress: SavedProgress) -> bool:
    """A stream stored in format 1 has its thought in its text, and must go on that way."""
    if prompt.grammar or progress.reasoning or not progress.text:
        return False
    return checkpoint.decode(list(progress.token_ids)).startswith(progress.text)


class Answer:
    """Its tokens may run ahead of its text: `append` is cheap, and `report` detokenises what is new.

    Under a grammar it also grows by the tokens that are forced. While a slow grammar is at work, steps
    pass in which it gains none.
    """

    def __init__(
        self, number: int, prompt: Prompt, checkpoint: ModelCheckpoint, progress: SavedProgress
    ) -> None:
        self.number = number
        self.prompt = prompt
        self.tokens: list[int] = []
        self.finish_reason: str | None = None
        self.cached_tokens = 0
        self._checkpoint = checkpoint
        self._reply = _reader(prompt, checkpoint, progress)
        self._sent_ahead = len(progress.text)
        self._max_tokens = max(prompt.max_tokens, len(progress.token_ids))  # it may have had a larger cache
        self._unreported: list[SampledToken] = []
        self.matcher: PacedMatcher | None = None
        self._sampled: SampledToken | None = None  # it joins the answer once the matcher has consumed it
        self._is_complete = self._is_stuck = False  # as the matcher has it
        # Replaying the earlier worker's tokens restores whatever it was holding back.
        self.tokens += progress.token_ids
        for length, token in enumerate(self.tokens, 1):
            self._read(token, length)
        # It sent each piece of a call in one event with the token that made it.
        replayed = self._reply.unsent
        self._reply.unsent = Unsent(replayed.reasoning[len(progress.reasoning) :], replayed.text)
        if prompt.compiled and not self.finish_reason:
            self._begin(prompt.compiled.result())

    @property
    def has_ended(self) -> bool:
        """Whether it is known to have ended, with no look at its text. Only that can show a stop string."""
        if self.finish_reason or self._is_complete or self._is_stuck:
            return True
        return len(self.tokens) >= self._max_tokens or any(map(self._is_end, self.tokens[-1:]))

    @property
    def may_run_ahead(self) -> bool:
        """Whether the token that is being sampled may be its next, and yet not its last."""
        return len(self.tokens) + 1 < self._max_tokens and not (self.matcher and self.matcher.is_stalled)

    def append(self, choice: SampledToken) -> None:
        if self.matcher is None:
            self.tokens.append(choice.token)
            self._unreported.append(choice)
            return
        if not self.matcher.is_stalled:
            self._sampled = choice
            self.matcher.append(choice.token)
        if progress := self.matcher.poll():
            tokens, self._is_complete, self._is_stuck = progress
            self._grow(tokens)

    def verify_draft(self, choices: Sequence[SampledToken | None], draft: Draft) -> int:
        """Append the choices for as long as the answer bears out the draft that they assumed.

        Returns how many drafted tokens it did bear out. A missing choice is left to a step of its own.
        """
        start = len(self.tokens)
        for at, choice in enumerate(choices):
            if len(self.tokens) == start + at:  # or the grammar has forced this one
                if choice is None or (at and self.has_ended):
                    return at
                self.append(choice)
                if len(self.tokens) == start + at or (self.matcher and self.matcher.is_stalled):
                    return at
            if at < len(draft) and self.tokens[start + at] != draft[at]:
                return at
        return len(draft)

    def extend(self, choice: SampledToken | None) -> Delta:
        """Add the next token, and report it. None means that the model's output was not a number."""
        if choice is None:
            return self._fail("the model's output was NaN or infinite")
        self.append(choice)
        return self.report()

    def fail_alone(self, error: Exception) -> Delta:
        """Fail an answer that made the model raise even when alone. The error might quote the caller."""
        reason = "ran out of memory" if is_out_of_memory(error) else f"raised {type(error).__name__}"
        log.warning("the model %s on one sequence, which fails alone", reason)
        return self._fail(f"the model {reason} on this prompt")

    def report(self) -> Delta:
        """The tokens and the text that have not been sent yet, and the state of the answer."""
        new, self._unreported = self._read_all(self._unreported), []
        if self._is_complete and not self.finish_reason:  # with no new token, as for the empty text
            self._finish(ended=True)
        unsent, self._reply.unsent = self._reply.unsent, Unsent()
        text = unsent.text[self._sent_ahead :]
        self._sent_ahead = max(self._sent_ahead - len(unsent.text), 0)
        return Delta(
            self.number,
            text,
            token_ids=[choice.token for choice in new],
            logprobs=[self._describe(choice.logprobs) for choice in new if choice.logprobs] or None,
            finish_reason=None if self._is_stuck else self.finish_reason,
            error=ItemError(CANNOT_FOLLOW) if self._is_stuck else None,
            prompt_tokens=len(self.prompt.tokens),
            cached_tokens=self.cached_tokens,
            completion_tokens=len(self.tokens),
            reasoning=unsent.reasoning,
            tool_calls=unsent.calls,
        )

    def _fail(self, message: str) -> Delta:
        delta = self.report()
        delta.error = delta.error or ItemError(message)
        return delta

    def _begin(self, paced: PacedGrammar) -> None:
        """Thousands may begin at once, so none compiles its grammar, or ends, before it is in a step."""
        grammar = paced.grammar
        if not self.tokens:
            self._grow(grammar.opening[: self._max_tokens - 1])
        matcher = Matcher(grammar, self.tokens, self._max_tokens, ignore_eos=self.prompt.body.ignore_eos)
        self.matcher = PacedMatcher(paced, matcher)

    def _grow(self, tokens: list[int]) -> None:
        """Add the token that was sampled, if there is one, and those that are forced."""
        top = self.prompt.body.logprobs
        for token in tokens:
            certain = None if top is None else [(token, 0.0)] * (2 if top else 1)
            self.tokens.append(token)
            self._unreported.append(self._sampled or SampledToken(token, certain))
            self._sampled = None

    def _is_end(self, token: int) -> bool:
        # A matcher honours `ignore_eos` itself, for as long as anything else can follow.
        may_end = self.prompt.compiled is not None or not self.prompt.body.ignore_eos
        return may_end and token in self._checkpoint.end_tokens

    def _read_all(self, new: list[SampledToken]) -> list[SampledToken]:
        """Turn the newest tokens into text, and return them. Those forced after a stop string are dropped."""
        before = len(self.tokens) - len(new)
        for count, choice in enumerate(new, 1):
            self._read(choice.token, before + count)
            if self.finish_reason:
                del self.tokens[before + count :]
                return new[:count]
        return new

    def _read(self, token: int, length: int) -> None:
        """Turn into text the token that brought the answer to `length`."""
        ended = self._is_end(token)
        if not ended:
            self._reply.feed(token)
        ended = ended or (self._is_complete and length == len(self.tokens))
        if ended or self._reply.is_stopped or length >= self._max_tokens:
            self._finish(ended=ended)

    def _finish(self, *, ended: bool) -> None:
        reply = self._reply
        reply.end(is_cut=not ended)
        # A stop string cuts short what a constraint asks for, and only a valid answer may say "stop".
        is_whole = self.prompt.body.constraint is None if reply.is_stopped or reply.is_malformed else ended
        self.finish_reason = ("tool_calls" if reply.has_calls else "stop") if is_whole else "length"

    def _describe(self, logprobs: TokenLogprobs) -> dict[str, Any]:
        spell = self._checkpoint.spell
        if self.matcher:  # a token that the grammar forbids is not listed
            logprobs = [logprobs[0], *(pair for pair in logprobs[1:] if pair[1] > LOWEST_LOGPROB)]
        chosen, *top = ({"token": spell(token), "logprob": logprob} for token, logprob in logprobs)
        return {**chosen, "top_logprobs": top}
