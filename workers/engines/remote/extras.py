"""The fields that some backends need and others refuse. A backend gets those that it took at start."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from busload.wire.tenants import DEFAULT_TENANT
from busload.workers.engines.remote.backend import PROBE_TEXT
from busload.workers.engines.remote.calls import BackendCall

# These values ask for nothing, but where they are left out, a backend may put in the model's own.
_NEUTRAL: dict[str, Any] = {"top_k": 0, "min_p": 0, "repetition_penalty": 1, "reasoning_effort": "none"}
_REASONING = ("reasoning_content", "reasoning")  # of a message: llama.cpp's name, and vLLM's
_EXTRAS = ("cache_salt", *_NEUTRAL, "repeat_penalty", *_REASONING)


def find_extras(probe: BackendCall, refuses: Callable[[BackendCall], bool]) -> frozenset[str]:
    """All of them, or else as many as the backend takes together."""
    fields: dict[str, Any] = probe.fields | _NEUTRAL
    if "messages" in fields:
        reply = {"role": "assistant", "content": PROBE_TEXT, "reasoning_content": PROBE_TEXT}
        fields["messages"] = [*fields["messages"], reply, *fields["messages"]]
    else:
        del fields["reasoning_effort"]
    probe = replace(probe, fields=fields)
    if not refuses(with_extras(probe, _EXTRAS, "probe")):
        return frozenset(_EXTRAS)
    taken: list[str] = []
    for name in _EXTRAS:
        if not refuses(with_extras(probe, [*taken, name], "probe")):
            taken.append(name)
    return frozenset(taken)


def with_extras(call: BackendCall, extras: Collection[str], tenant: str) -> BackendCall:
    """The call as a backend that takes only these `extras` gets it."""
    fields = dict(call.fields)
    if "cache_salt" in extras and tenant != DEFAULT_TENANT:
        fields["cache_salt"] = tenant  # so that tenants never share a cached prefix
    if "repeat_penalty" in extras and "repetition_penalty" in fields:
        fields["repeat_penalty"] = fields["repetition_penalty"]  # llama.cpp's name
    for name, neutral in _NEUTRAL.items():
        if name not in extras and fields.get(name) == neutral:
            del fields[name]
    if "messages" in fields:
        fields["messages"] = [_with_reasoning(message, extras) for message in fields["messages"]]
    return replace(call, fields=fields)


def _with_reasoning(message: dict[str, Any], extras: Collection[str]) -> dict[str, Any]:
    message = dict(message)
    if reasoning := message.pop("reasoning_content", None):
        message |= {name: reasoning for name in _REASONING if name in extras}
    return message
