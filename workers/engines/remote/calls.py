"""A generation request as calls in OpenAI's terms, one for each answer."""

from dataclasses import dataclass
from typing import Any

from busload.kinds.generate import GenerateBody
from busload.workers.engines.remote.backend import estimate_tokens

LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")  # of a chat: the older spelling, and the newer

# Servers refuse fields that they do not know, so these go only when the caller has set them.
_OPTIONAL = {
    "top_k",
    "stop",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "ignore_eos",
    "min_p",
    "logit_bias",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "chat_template_kwargs",
    "continue_final_message",
    "reasoning_effort",
}
_USUAL_ANSWER_TOKENS = 256


@dataclass(frozen=True, slots=True)
class BackendCall:
    body: GenerateBody  # of the request that it gives one answer to
    fields: dict[str, Any]
    prompt_tokens: int  # an estimate
    is_constrained: bool  # by a constraint, or by tools

    @property
    def cost(self) -> int:
        """The tokens that it may take in all, by which the ranks share the backend."""
        return self.prompt_tokens + (self.body.max_tokens or _USUAL_ANSWER_TOKENS)


def calls_for(body: GenerateBody, limit_field: str) -> list[BackendCall]:
    shared = {
        "stream": True,
        "stream_options": {"include_usage": True},
        # Left out, these would take the server's defaults, which are often the model's and not OpenAI's.
        "temperature": body.temperature,
        "top_p": body.top_p,
        **body.model_dump(include=_OPTIONAL, exclude_defaults=True),
        **_constraint(body),
    }
    if is_constrained := bool(body.tools or body.constraint):
        # Left to the worker, which must know if one is why an answer falls short.
        shared.pop("stop", None)
    sources = [_completion(body, prompt) for prompt in body.prompt or ()] or [_chat(body, limit_field)]
    return [
        BackendCall(body, shared | fields | _seed(body, answer), tokens, is_constrained)
        for fields, tokens in sources
        for answer in range(body.n)
    ]


def _constraint(body: GenerateBody) -> dict[str, Any]:
    """A schema goes as `response_format`, which every backend knows. OpenAI and vLLM want a name with it."""
    outputs, wanted = body.structured_outputs, body.response_format
    if outputs and "json" not in outputs:
        return {"structured_outputs": outputs}
    if outputs:
        wanted = {"type": "json_schema", "json_schema": {"schema": outputs["json"]}}
    if wanted and "json_schema" in wanted:
        given = {name: value for name, value in wanted["json_schema"].items() if value is not None}
        return {"response_format": {**wanted, "json_schema": {"name": "answer", **given}}}
    return {"response_format": wanted} if wanted else {}


def _chat(body: GenerateBody, limit_field: str) -> tuple[dict[str, Any], int]:
    messages = body.messages or []
    fields: dict[str, Any] = {"messages": [message.model_dump(exclude_none=True) for message in messages]}
    if body.continue_final_message:
        fields["add_generation_prompt"] = False  # vLLM refuses to do both
    if body.max_tokens is not None:
        fields[limit_field] = body.max_tokens
    if body.logprobs is not None:
        fields |= {"logprobs": True, "top_logprobs": body.logprobs}
    return fields, sum(estimate_tokens(message.content) for message in messages)


def _completion(body: GenerateBody, prompt: str) -> tuple[dict[str, Any], int]:
    # An explicit null, because an absent `max_tokens` means 16 on this route.
    fields: dict[str, Any] = {"prompt": prompt, "max_tokens": body.max_tokens}
    if body.logprobs is not None:
        fields["logprobs"] = body.logprobs
    return fields, estimate_tokens(prompt)


def _seed(body: GenerateBody, answer: int) -> dict[str, int]:
    """One seed for all `n` calls would make their answers the same. The sum wraps to stay in 64 bits."""
    return {} if body.seed is None else {"seed": (body.seed + answer + 2**63) % 2**64 - 2**63}
