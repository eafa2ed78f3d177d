"""Going on from token ids, through what vLLM adds to OpenAI's API."""

import re
from dataclasses import replace

from busload.workers.engines.protocol import SavedProgress
from busload.workers.engines.remote import faults
from busload.workers.engines.remote.backend import Backend
from busload.workers.engines.remote.calls import LIMIT_FIELDS, BackendCall
from busload.workers.engines.remote.replies import DetokenizeReply, TokenizeReply

WITH_IDS = {"return_token_ids": True}

_RENDERED = ("messages", "chat_template_kwargs", "continue_final_message", "add_generation_prompt")
_CHAT_ONLY = frozenset({*_RENDERED, "max_completion_tokens", "logprobs", "top_logprobs"})
_MARKER = re.compile(r"<[^<>\s]+>")  # such as </think>
_TAIL_CHARACTERS = 64


async def tokenize(backend: Backend, call: BackendCall) -> list[int]:
    """The ids of a call's prompt, or of its chat as the template renders it."""
    source = {name: call.fields[name] for name in ("prompt", *_RENDERED) if name in call.fields}
    return (await backend.post("/tokenize", source, TokenizeReply)).tokens


async def detokenize(backend: Backend, token_ids: list[int]) -> str:
    return (await backend.post("/detokenize", {"tokens": token_ids}, DetokenizeReply)).prompt


def continuation(call: BackendCall, ids: list[int], limit: int | None, thinking: bool = False) -> BackendCall:
    """The call for what follows these token ids."""
    if thinking:
        # Only the chat route tells reasoning from text. It takes ids as from a prefill done elsewhere.
        limits = {name: limit for name in LIMIT_FIELDS if name in call.fields}
        return replace(call, fields=call.fields | limits | {"kv_transfer_params": {"prompt_token_ids": ids}})
    fields = {name: value for name, value in call.fields.items() if name not in _CHAT_ONLY}
    return replace(call, fields=fields | {"prompt": ids, "max_tokens": limit, "logprobs": call.body.logprobs})


def unsent(decoded: str, sent: SavedProgress) -> tuple[str, str]:
    """The reasoning and the text that were held back, given all that the sent tokens decode to."""
    if not sent.reasoning:
        return "", _after(decoded, sent.text)
    if sent.text:
        return "", _after(decoded.replace(sent.reasoning, "", 1), sent.text)
    reasoning, *text = _MARKER.split(_after(decoded, sent.reasoning), maxsplit=1)
    return reasoning, "".join(text).lstrip()


def _after(decoded: str, sent: str) -> str:
    # Some tokenizers drop the space before the first word.
    for whole in (sent, sent.removeprefix(" ")):
        if decoded.startswith(whole):
            return decoded[len(whole) :]
    # `decoded` also spells out markers and special tokens, so look for the longest end that is unbroken.
    for start in range(max(len(sent) - _TAIL_CHARACTERS, 0), len(sent)):
        _, found, rest = decoded.rpartition(sent[start:])
        if found:
            return rest
    raise faults.interrupted("the stream broke")
