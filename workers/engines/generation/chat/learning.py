"""Learning a model's syntax from its chat template, by having it write replies whose parts we know."""

import json
import re
from collections.abc import Callable, Sequence, Set

from busload.wire.results import Json
from busload.workers.engines.generation.chat.syntax import TAG, ArgumentTags, CallSyntax, Thinking
from busload.workers.engines.generation.chat.template import ChatTemplate

_USUAL_THINKING = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
QUESTION = {"role": "user", "content": "zq_question"}  # no template has a word that begins with zq_
ANSWER = {"role": "assistant", "content": "zq_text"}
_THOUGHT = ANSWER | {"reasoning_content": "zq_thought"}
_ID = "call_0123456789zq_id"
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A value."} for key in ("zq_a", "zq_b")},
    "required": ["zq_a"],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "zq_purpose", "parameters": _PARAMETERS}}
    for name in ("zq_first", "zq_second")
]


def learn_end_of_turn(template: ChatTemplate, end_tokens: Set[int]) -> set[int]:
    """The token that the template puts after an answer, unless one of `end_tokens` stands there."""

    def after(word: str, turns: list[Json], *until: str) -> list[int | None]:
        gaps = _gaps(template.transcript(turns), word, *until) or ["", ""]
        return [template.control_tokens.get(piece) for piece in template.split(gaps[1]) if piece.strip()]

    between_turns = after("zq_text", [QUESTION, ANSWER, QUESTION], "zq_question")
    # Where nothing closes a turn, the opening of the next one does.
    first, *_ = after("zq_text", [QUESTION, ANSWER]) or between_turns or [None]
    ends_thoughts_too = first in after("zq_thought", [QUESTION, _THOUGHT], "zq_text")
    return set() if first is None or ends_thoughts_too or end_tokens & set(between_turns) else {first}


def learn_thinking(
    template: ChatTemplate, response_template: Json | None, calls: CallSyntax | None
) -> Thinking | None:
    fields = response_template["fields"] if response_template else {}
    stated = fields.get("reasoning_content") or fields.get("thinking") or {}
    markers = stated.get("open"), stated.get("close")
    if not all(isinstance(marker, str) for marker in markers):
        usual = (pair for pair in _USUAL_THINKING if any(marker in template.source for marker in pair))
        markers = next(usual, (None, None))
    opening, closing = markers
    if not (opening and closing):
        return None
    gaps = _gaps(template.transcript([QUESTION, _THOUGHT]), "zq_thought", closing, "zq_text")
    if calls and not gaps:  # some templates keep a thought only before a call
        chat = template.transcript([QUESTION, _THOUGHT | _calling({})], _TOOLS)
        gaps = _gaps(chat, "zq_thought", closing, calls.opening)
    return Thinking(opening, closing, gaps[2] if gaps else "\n\n")


def learn_calls(template: ChatTemplate, end_tokens: Sequence[str]) -> CallSyntax | None:
    """None unless the template shows tools, calls and results, and writes calls as we can follow."""
    result = {"role": "tool", "tool_call_id": _ID, "name": "zq_first", "content": "zq_result"}
    chat = template.transcript([QUESTION, _calling({"zq_a": "zq_value"}), result], _TOOLS)
    if not ("zq_purpose" in chat and "zq_result" in chat):
        return None
    before, _, after = template.transcript([QUESTION, ANSWER], _TOOLS).partition("zq_text")
    before = before.rstrip()

    def write(*arguments: Json) -> str:
        """The text of calls, without the chat around them."""
        chat = template.transcript([QUESTION, _calling(*arguments)], _TOOLS)
        if not (before and chat.startswith(before)):
            return ""
        text = chat.removeprefix(before).removesuffix(after)
        for token in end_tokens:
            text = text.partition(token)[0]
        return text.strip()

    syntax = _json_syntax(write) or _tagged_syntax(write)
    # What is left of our own words, such as a second copy of the name, is no fixed markup.
    return None if "zq_" in repr(syntax) else syntax


def _json_syntax(write: Callable[..., str]) -> CallSyntax | None:
    arguments = {"zq_a": "zq_value"}
    for layout in (json.dumps(arguments), json.dumps(arguments, separators=(",", ":"))):
        if (one := _gaps(write(arguments), "zq_first", layout)) and one[0] and one[1]:
            opening, middle, closing = one
            two = _gaps(write(arguments, arguments), "zq_first", layout, "zq_second", layout)
            repeats = two and [*two[:2], *two[3:]] == [opening, middle, middle, closing]
            return CallSyntax(opening, middle, (two[2] or None) if two and repeats else None, closing)
    return None


def _tagged_syntax(write: Callable[..., str]) -> CallSyntax | None:
    bare = _gaps(write({}), "zq_first")
    numbers = _gaps(write({"zq_a": 7101, "zq_b": 7202}), "zq_first", "zq_a", "7101", "zq_b", "7202")
    string = _gaps(write({"zq_a": "zq_value"}), "zq_first", "zq_a", "zq_value")
    if not (bare and numbers and string):
        return None
    opening, before_key, after_key, between_keys, _, end = numbers
    quote, unquote = string[2].removeprefix(after_key), string[3].removesuffix(end)
    # Where no quote ends a string, the tag after every value does.
    tag = None if unquote else re.match(rf"\s*(?:{TAG.pattern})", end)
    after_value = tag[0] if tag else ""
    closing = end.removeprefix(after_value)
    middle = bare[1].removesuffix(closing)
    if not (opening and (unquote or after_value) and bare[1].endswith(closing)):
        return None
    leads = before_key.removeprefix(middle), between_keys.removeprefix(after_value)
    tags = ArgumentTags(*leads, after_key, after_value, quote, unquote)
    two = _gaps(write({}, {}), "zq_first", "zq_second")
    return CallSyntax(opening, middle, (two[1].removeprefix(middle) or None) if two else None, closing, tags)


def _calling(*arguments: Json) -> Json:
    calls = [
        {"id": _ID, "type": "function", "function": {"name": name, "arguments": given}}
        for name, given in zip(("zq_first", "zq_second"), arguments, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _gaps(text: str, *parts: str) -> list[str] | None:
    """What lies before, between and after these parts of a text. None unless it has them, in this order."""
    gaps = []
    for part in parts:
        gap, found, text = text.partition(part)
        if not found:
            return None
        gaps.append(gap)
    return [*gaps, text]
