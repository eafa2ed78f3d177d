"""From the bodies of OpenAI's API to busload's. No I/O."""

from busload.errors import InvalidRequest
from busload.kinds.embed import EmbedBody
from busload.kinds.generate import GenerateBody
from busload.producers.gateway.http.endpoint import ApiCall, flag_of, model_of
from busload.producers.gateway.openai.functions import as_tools
from busload.wire.results import Json

COMPLETION_MAX_TOKENS = 16  # OpenAI's default, for text completions only


def parse_embedding(fields: Json) -> ApiCall:
    # Vectors cross Redis as base64 either way: it is half the size, and far quicker to parse.
    as_floats = fields.get("encoding_format") in (None, "float")
    body = EmbedBody.parse(fields | {"encoding_format": "base64"} if as_floats else fields)
    return ApiCall(body, model_of(fields), "input", as_stored=True, as_floats=as_floats)


def parse_chat(fields: Json) -> ApiCall:
    call = _parse_generation(as_tools(fields), source="messages", other="prompt")
    call.as_function_call = bool(fields.get("functions"))
    return call


def parse_completion(fields: Json) -> ApiCall:
    if fields.get("max_tokens") is None:
        fields = fields | {"max_tokens": COMPLETION_MAX_TOKENS}
    return _parse_generation(fields, source="prompt", other="messages")


def _parse_generation(fields: Json, source: str, other: str) -> ApiCall:
    if fields.get(source) is None:
        raise InvalidRequest(f"{source} is required", param=source)
    if fields.get(other) is not None:
        raise InvalidRequest(f"{other} is not supported here", code="unsupported_parameter", param=other)
    if not isinstance(stream_options := fields.get("stream_options"), dict | None):
        raise InvalidRequest("stream_options must be an object", param="stream_options")
    body = GenerateBody.parse(fields)
    return ApiCall(
        body,
        model_of(fields),
        source,
        answers_per_item=body.n,
        stream=flag_of(fields, "stream"),
        include_usage=flag_of(stream_options or {}, "include_usage"),
    )
