"""A model's chat template, which alone may write its control tokens."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from busload.errors import InvalidRequest
from busload.wire.results import Json

# Unicode keeps this for a program's own use. It is put inside a control token that a caller spelled.
_BREAK = "\ufdd0"
_OWN_ARGUMENTS = {
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    *("conversations", "messages"),
}


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        named = tokenizer.chat_template
        self.source: str = "\n".join(named.values()) if isinstance(named, dict) else named or ""
        # The tokens that give a chat its structure, by their spelling.
        self.control_tokens: dict[str, int] = {
            token.content: number
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content in self.source and len(token.content.strip()) > 1)
        }
        longest_first = sorted(self.control_tokens, key=len, reverse=True)
        self._whole_token = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._first_character = _first_characters(longest_first)
        self._reserved = _OWN_ARGUMENTS | set(tokenizer.SPECIAL_TOKENS_ATTRIBUTES)
        # Some templates of models that also see images read only a list of parts.
        self._takes_parts = False
        as_text, as_parts = (
            "zq_text" in self.transcript([{"role": "user", "content": content}])
            for content in ("zq_text", [{"type": "text", "text": "zq_text"}])
        )
        self._takes_parts = as_parts and not as_text

    def render(
        self,
        turns: Sequence[Json],
        tools: Sequence[Json] = (),
        variables: Json | None = None,
        *,
        continued: bool = False,
    ) -> str:
        """The prompt for an assistant's next turn, or for the rest of the last one if that is `continued`."""
        variables = variables or {}
        if name := min(self._reserved & variables.keys(), default=None):
            message = f"chat_template_kwargs cannot set {name}, which the worker sets; leave it out"
            raise InvalidRequest(message, param="chat_template_kwargs")
        try:
            how = {"add_generation_prompt": not continued, "continue_final_message": continued}
            return self._apply(turns, tools, **how, **variables)
        except Exception as error:  # a template is a program, and may raise anything
            # Only the template's own words are passed on: any others might be the caller's.
            reason = str(error) if str(error) in self.source else "check their roles and order"
            message = f"the model's chat template rejects these messages: {reason}"
            raise InvalidRequest(message, param="messages") from None

    def transcript(
        self, turns: Sequence[Json], tools: Sequence[Json] = (), variables: Json | None = None
    ) -> str:
        """A finished chat as the template writes it, or nothing if the template rejects it."""
        try:
            return self._apply(turns, tools, **variables or {})
        except Exception:
            return ""

    def split(self, text: str) -> list[str]:
        """The control tokens of a text, and the runs of text between them."""
        return [piece for piece in self._whole_token.split(text) if piece]

    def escaped(self, value: Any, but: Sequence[str] = ()) -> Any:
        """A caller's JSON, such that `encode` reads the control tokens that it spells as plain text."""
        if isinstance(value, dict):
            return {self.escaped(key, but): self.escaped(item, but) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escaped(item, but) for item in value]
        if not isinstance(value, str):
            return value
        text = self._first_character.sub(rf"\g<0>{_BREAK}", value.replace(_BREAK, ""))
        for kept in but:
            text = text.replace(self.escaped(kept), kept)
        return text

    def encode(self, text: str) -> list[int]:
        first, *others = text.split(_BREAK)
        tokens = self._encode(first)
        newline = self._encode("\n") if others else []
        for piece in others:
            # SentencePiece would put a space before a piece that began a text.
            after = self._encode(f"\n{piece}")
            tokens += after[len(newline) :] if after[: len(newline)] == newline else self._encode(piece)
        return tokens

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _apply(self, turns: Sequence[Json], tools: Sequence[Json], **how: Any) -> str:
        if self._takes_parts:
            turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        if "reasoning_content" not in self.source:
            turns = [_with_thought_respelled(turn) for turn in turns]
        return str(
            self.tokenizer.apply_chat_template(list(turns), list(tools) or None, tokenize=False, **how)
        )


def _with_thought_respelled(turn: Json) -> Json:
    thought = turn.get("reasoning_content")
    return turn | {"reasoning": thought, "thinking": thought} if thought else turn


def _first_characters(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each token, and so finds even tokens that overlap."""
    rests = defaultdict(list)
    for token in tokens:
        rests[token[0]].append(re.escape(token[1:]))
    options = (f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items())
    return re.compile("|".join(options) or "(?!)")
