"""A model's tokens as llguidance must know them: the bytes of each, and the way to spell a forced text."""

import json
import weakref
from collections.abc import Sequence

from llguidance import LLTokenizer, TokenizerWrapper

from busload.workers.engines.generation.checkpoint import ModelCheckpoint

_SAMPLE = "the bus is late"
_SPELLED_CHARS = 1024


class Vocabulary:
    """Raises `ValueError` for a tokenizer whose text is not simply its tokens' bytes in a row."""

    def __init__(self, checkpoint: ModelCheckpoint) -> None:
        self.end_tokens = sorted(token for token in checkpoint.end_tokens if token < checkpoint.vocabulary)
        if not self.end_tokens:
            raise ValueError("it has no end token")
        if not checkpoint.tokenizer.is_fast:
            raise ValueError("its tokenizer is not one of the tokenizers library")
        speller = _Speller(checkpoint, self.end_tokens)
        self.tokenizer, self.spell = speller.tokenizer, speller.spell
        self.spaces = self.tokenizer.greedy_tokenize(" ")
        decoded = checkpoint.decode(self.tokenizer.tokenize_str(f" {_SAMPLE}"))
        if decoded.removeprefix(" ") != _SAMPLE:
            raise ValueError("its tokenizer changes a text as it decodes")
        # SentencePiece begins a text with a space, which is no part of it.
        self.drops_first_space = decoded == _SAMPLE


class _Speller:
    """What `llguidance.TokenizerWrapper` wraps. It has just the model's tokens, be they more or fewer."""

    bos_token_id = None

    def __init__(self, checkpoint: ModelCheckpoint, end_tokens: Sequence[int]) -> None:
        known = self._known = LLTokenizer(_description(checkpoint), slices=[])
        named = range(min(known.vocab_size, checkpoint.vocabulary))
        padding = range(len(named), checkpoint.vocabulary)
        self.tokens = [known.decode_bytes([token]) for token in named]
        self.tokens += [b"<[%d]>" % token for token in padding]
        # No text is ever spelled with these. An end token may be an ordinary one, and would end it early.
        self.special_token_ids = {*filter(known.is_special_token, named), *padding, *end_tokens}
        self.eos_token_id = end_tokens[0]
        self.tokenizer = known  # the wrapper tries a call
        wrapper = TokenizerWrapper(weakref.proxy(self))  # the collector cannot see a cycle through Rust
        wrapper.special_token_ids = list(self.special_token_ids)
        self.tokenizer = LLTokenizer(wrapper, eos_token=list(end_tokens))

    def __call__(self, forced: bytes) -> list[int]:
        """llguidance asks again and again for all that is forced. An end token stands for the rest."""
        text = forced.decode()
        rest = [self.eos_token_id] if len(text) > _SPELLED_CHARS else []
        return self.spell(text[:_SPELLED_CHARS]) + rest

    def spell(self, text: str) -> list[int]:
        """The usual tokens, unless they normalise the text or take a part of it for a special token."""
        usual = self._known.tokenize_str(text)
        if self._spells(usual, text):
            return usual
        longest = self.tokenizer.greedy_tokenize(text)
        # If nothing spells it, an end token in its place fails the answer.
        return longest if self._spells(longest, text) else [self.eos_token_id]

    def _spells(self, tokens: list[int], text: str) -> bool:
        is_plain = self.special_token_ids.isdisjoint(tokens) and max(tokens, default=0) < len(self.tokens)
        return is_plain and self._known.decode_bytes(tokens) == text.encode()


def _description(checkpoint: ModelCheckpoint) -> str:
    description = json.loads(checkpoint.tokenizer.backend_tokenizer.to_str())
    description |= {"padding": None, "truncation": None}
    decoder = description["decoder"] or {}
    if decoder.get("type") == "Metaspace":  # T5's, which llguidance knows only in Llama's words
        space = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
        description["decoder"] = {"type": "Sequence", "decoders": [space, {"type": "ByteFallback"}]}
    return json.dumps(description)
