"""From a request's body to one item for each answer."""

import hashlib
import secrets
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from busload.errors import ItemError
from busload.kinds.generate import GenerateBody, grammars
from busload.workers.engines.generation.chat.shape import ReplyShape
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.grammar.pacing import PacedGrammar
from busload.workers.engines.protocol import Item

_PIECE_CHARS = 2**15
# Far more than a cut adds to a count. It splits one token, or at worst a word that WordPiece would have given
# up on, and that is 100 characters on each side.
_TOKENS_PER_CUT = 256


@dataclass(frozen=True, slots=True)
class Prompt:
    """An item's payload."""

    tokens: Sequence[int]
    body: GenerateBody
    max_tokens: int  # what the body asks for, or what there is room for
    seed: int  # this answer's own, of 64 bits
    grammar: str | None = None  # of the whole answer, in llguidance's Lark
    compiled: Future[PacedGrammar] | None = None  # the engine fills this in
    shape: ReplyShape | None = None  # a chat's


def prepare(
    body: GenerateBody, checkpoint: ModelCheckpoint, cache_tokens: int | None = None
) -> list[Item | ItemError]:
    limit = min(checkpoint.context, cache_tokens or checkpoint.context)
    shape = None
    prompts: list[list[int] | None]
    if body.messages is None:
        prompts = [tokens_within(limit, text, checkpoint.tokenizer) for text in body.prompt or ()]
        grammar = grammars.grammar(constraint) if (constraint := body.as_enforced().constraint) else None
    elif chat := checkpoint.chat.prompt(body, lambda text: _may_fit(limit, text, checkpoint.tokenizer)):
        prompts, shape, grammar = [chat.tokens], chat.shape, chat.grammar
    else:
        prompts, grammar = [None], None
    slots: list[Item | ItemError] = []
    for tokens in prompts:
        if tokens is None:
            slots += [_too_long(f"more than {limit}", limit, checkpoint.context)] * body.n
            continue
        # An encoder's prompt takes no room from the answer.
        room = limit if checkpoint.has_encoder else limit - len(tokens)
        if not tokens:
            slots += [ItemError("the prompt is empty", code="empty_input")] * body.n
        elif len(tokens) > limit or room < 1:
            slots += [_too_long(len(tokens), limit, checkpoint.context)] * body.n
        elif max(tokens) >= checkpoint.vocabulary:
            # On a GPU this would be a device-side assertion, which takes every other sequence with it.
            message = "the prompt holds a special token that the model has no weights for"
            slots += [ItemError(message)] * body.n
        else:
            max_tokens = min(body.max_tokens or room, room)
            for index in range(body.n):
                prompt = Prompt(tokens, body, max_tokens, _seed(body, index), grammar, shape=shape)
                slots.append(Item(prompt, len(tokens)))
    return slots


def fit(item: Item, checkpoint: ModelCheckpoint, cache_tokens: int | None) -> Item | ItemError:
    """An item for a KV cache that may be smaller than the one that it was prepared for."""
    prompt: Prompt = item.payload
    if cache_tokens is None or (room := cache_tokens - len(prompt.tokens)) >= prompt.max_tokens:
        return item
    if room < 1:
        return _too_long(len(prompt.tokens), cache_tokens, checkpoint.context)
    return replace(item, payload=replace(prompt, max_tokens=room))


def tokens_within(limit: int, text: str, tokenizer: Any) -> list[int] | None:
    """A text's tokens, or None if it is plainly past the limit."""
    if not _may_fit(limit, text, tokenizer):
        return None
    return list(tokenizer.encode(text, verbose=False)) if text else []


def _may_fit(limit: int, text: str, tokenizer: Any) -> bool:
    """A long text is counted in pieces, and only until it is plainly past the limit."""
    if len(text) > max(_PIECE_CHARS, limit):
        at_least = 0
        for start in range(0, len(text), _PIECE_CHARS):
            piece = text[start : start + _PIECE_CHARS]
            count = len(tokenizer.encode(piece, add_special_tokens=False, verbose=False))
            at_least += max(count - _TOKENS_PER_CUT, 0)
            if at_least > limit:
                return False
    return True


def _seed(body: GenerateBody, index: int) -> int:
    if body.seed is None:
        return secrets.randbits(64)
    return int.from_bytes(hashlib.blake2b(f"{body.seed}/{index}".encode(), digest_size=8).digest())


def _too_long(tokens: int | str, limit: int, context: int) -> ItemError:
    what, remedy = "the model's context", "shorten it"
    if limit < context:
        what, remedy = "the worker's KV cache", "shorten it, or raise --kv-cache-bytes"
    message = f"the prompt has {tokens} tokens, but {what} holds {limit}, the answer included; {remedy}"
    return ItemError(message, code="prompt_too_long")
