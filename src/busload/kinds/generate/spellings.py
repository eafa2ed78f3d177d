"""From the fields that OpenAI's clients send to a generation's own."""

from typing import Any

from busload.errors import InvalidRequest
from busload.wire.results import Json

# Beside every body's harmless fields: these cannot change an answer, whatever their value.
IGNORED_FIELDS = frozenset(
    {
        "access_programs",
        "background_options",
        "cache_control",
        "client_metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "storage_routing",
        "store",
        "verbosity",  # a hint that only OpenAI's models are trained on
    }
)

# Parameters that we lack, with the values that ask nothing of us. Frameworks send these unbidden.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "context_management": ([],),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "length_penalty": (1,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "stop_token_ids": ([],),
    "suffix": ("",),
    "typical_p": (1,),
}


def respelled(sent: Json) -> Json:
    """Drop what asks for nothing, and take a chat's names for `max_tokens` and `logprobs`."""
    match sent.get("prompt_cache_options"):
        case {"prewarm": True}:
            raise InvalidRequest("prewarm is not supported; ask for one token", param="prompt_cache_options")
    fields = {
        name: value
        for name, value in sent.items()
        if name not in IGNORED_FIELDS and value not in NEUTRAL_VALUES.get(name, ())
    }
    if fields.get("response_format") == {"type": "text"}:
        del fields["response_format"]
    if "prompt" in fields and fields.get("reasoning_effort") == "none":
        del fields["reasoning_effort"]
    match fields.get("tool_choice"):
        case {"type": "allowed_tools", "allowed_tools": allowed}:
            fields |= _allowed_only(fields.get("tools"), allowed)
    if not fields.get("tools"):
        fields.pop("parallel_tool_calls", None)
        if fields.get("tool_choice") == "none":
            del fields["tool_choice"]
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    if fields.get("logprobs") is True:
        fields["logprobs"] = fields.pop("top_logprobs", 0)
    elif fields.pop("top_logprobs", 0):
        raise InvalidRequest("top_logprobs needs logprobs=true", param="top_logprobs")
    elif fields.get("logprobs") is False:
        del fields["logprobs"]
    return fields


def _allowed_only(tools: Any, allowed: Any) -> Json:
    """The `tools` and `tool_choice` that a choice of the type "allowed_tools" comes to."""
    try:
        by_name = {tool["function"]["name"]: tool for tool in tools}
        names = {tool["function"]["name"] for tool in allowed["tools"]}
        if allowed["mode"] in ("auto", "required") and names <= by_name.keys():
            return {
                "tools": [by_name[name] for name in by_name if name in names],
                "tool_choice": allowed["mode"],
            }
    except (KeyError, TypeError):
        pass
    message = 'allowed_tools needs the mode "auto" or "required", and functions that are among tools'
    raise InvalidRequest(message, param="tool_choice")
