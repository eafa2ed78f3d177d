"""What one backend needs in a call and what it refuses, found out at start by trying."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from busload.errors import ItemError
from busload.kinds.generate import ChatMessage, GenerateBody
from busload.wire.tenants import DEFAULT_TENANT
from busload.workers.engines.remote import resume
from busload.workers.engines.remote.backend import PROBE_TEXT, Backend
from busload.workers.engines.remote.calls import LIMIT_FIELDS, BackendCall, calls_for
from busload.workers.engines.remote.reader import AnswerReader

THINKING_TOKENS = 2048

# These values ask for nothing, but where they are left out, a backend may put in the model's own.
_NEUTRAL: dict[str, Any] = {"top_k": 0, "min_p": 0, "repetition_penalty": 1, "reasoning_effort": "none"}
_REASONING = ("reasoning_content", "reasoning")  # of a message: llama.cpp's name, and vLLM's
_EXTRAS = ("cache_salt", *_NEUTRAL, "repeat_penalty", *_REASONING)

# Some hosted models take only the newer spelling of the limit, and some that reason fail a call whose limit
# leaves no room for text. A base model takes no chat at all.
_GREETING = [ChatMessage(role="user", content=PROBE_TEXT)]
_PROBES = [
    calls_for(GenerateBody(messages=_GREETING, max_tokens=limit), field)[0]
    for limit in (1, THINKING_TOKENS)
    for field in LIMIT_FIELDS
] + calls_for(GenerateBody(prompt=[PROBE_TEXT], max_tokens=1), "max_tokens")


class Dialect:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.probe = backend.first_accepted(_PROBES, self.try_call)
        self.limit_field = next(field for field in LIMIT_FIELDS if field in self.probe.fields)
        self.resumes = backend.attempt(self._probe_resuming) is True
        self._extras = self._find_extras()

    def translate(self, call: BackendCall, tenant: str) -> BackendCall:
        fields = _with_extras(call.fields, self._extras, tenant)
        if self.resumes:  # so it is vLLM
            fields |= resume.WITH_IDS
            if tools := fields.get("tools"):  # it holds only a strict tool's arguments to their schema
                fields["tools"] = [tool | {"function": tool["function"] | {"strict": True}} for tool in tools]
        return replace(call, fields=fields)

    async def try_call(self, call: BackendCall) -> AnswerReader:
        reader = AnswerReader(self._backend, 0, call, send=lambda _: None)
        await reader.read(call)
        return reader

    async def _probe_resuming(self) -> bool:
        """Whether the backend tokenizes as it does for a call, reports an answer's ids, and takes ids."""
        call = replace(self.probe, fields=self.probe.fields | resume.WITH_IDS)
        prompt_ids = await resume.tokenize(self._backend, call)
        first = await self.try_call(call)
        if first.prompt_ids != prompt_ids or not first.token_ids:
            return False
        await resume.detokenize(self._backend, first.token_ids)
        second = await self.try_call(resume.continuation(call, prompt_ids, 1))
        return second.prompt_ids == prompt_ids

    def _find_extras(self) -> Collection[str]:
        """All of them, or else as many as the backend takes together."""
        fields = self.probe.fields | _NEUTRAL
        if "messages" in fields:
            reply = {"role": "assistant", "content": PROBE_TEXT, "reasoning_content": PROBE_TEXT}
            fields["messages"] = [*fields["messages"], reply, *fields["messages"]]
        else:
            del fields["reasoning_effort"]

        def takes(*extras: str) -> bool:
            """An outage is no refusal: it must not cost the tenants their salt."""
            call = replace(self.probe, fields=_with_extras(fields, extras, "probe"))
            return not isinstance(self._backend.attempt(self.try_call, call), ItemError)

        if takes(*_EXTRAS):
            return _EXTRAS
        taken: list[str] = []
        for name in _EXTRAS:
            if takes(*taken, name):
                taken.append(name)
        return taken


def _with_extras(fields: dict[str, Any], extras: Collection[str], tenant: str) -> dict[str, Any]:
    """The fields as a backend that takes only these `extras` gets them."""
    fields = dict(fields)
    if "cache_salt" in extras and tenant != DEFAULT_TENANT:
        fields["cache_salt"] = tenant  # so that tenants never share a cached prefix
    if "repeat_penalty" in extras and "repetition_penalty" in fields:
        fields["repeat_penalty"] = fields["repetition_penalty"]  # llama.cpp's name
    for name, neutral in _NEUTRAL.items():
        if name not in extras and fields.get(name) == neutral:
            del fields[name]
    if "messages" in fields:
        fields["messages"] = [dict(message) for message in fields["messages"]]
        for message in fields["messages"]:
            if reasoning := message.pop("reasoning_content", None):
                message |= {name: reasoning for name in _REASONING if name in extras}
    return fields
