"""Completes FastAPI's OpenAPI document with what it cannot see: the key, and bodies that are read by hand."""

from collections.abc import Sequence
from copy import deepcopy

from busload.kinds import KINDS
from busload.producers.gateway.http.api import Route
from busload.producers.gateway.http.error_forms import FORM_OF_PATH
from busload.producers.gateway.http.schemas import REF, reference
from busload.producers.gateway.openai.schemas import chat_message
from busload.wire.results import Json

_NO_KEY = ("401", "The API key is missing or wrong.")
_OTHER_SITE = ("403", "Another site's page made the call, and the gateway has no API key.")


def complete(draft: Json, routes: Sequence[Route], keys_required: bool) -> Json:
    document = deepcopy(draft)
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    schemas = document["components"]["schemas"]
    for kind in KINDS.values():  # the models that its body refers to
        schemas |= kind.body.model_json_schema(ref_template=REF).get("$defs", {})
    schemas["ChatMessage"] = chat_message()
    # FastAPI's own 422 is never sent: a validation error is a 400 like any other.
    del schemas["ValidationError"], schemas["HTTPValidationError"]

    for route in routes:
        if not (operation := document["paths"][route.path.replace(":path", "")].get(route.method.lower())):
            continue
        responses, error_form = operation["responses"], FORM_OF_PATH[route.path]
        if 422 not in error_form.meanings:
            responses.pop("422", None)
        if route.body:
            body = route.body()
            name = body.get("title") or _reply_name(operation).removesuffix("Reply") + "Request"
            schemas[name] = body
            operation["requestBody"] = {"required": True, "content": _json(name)}
        if not route.public:
            status, meaning = _NO_KEY if keys_required else _OTHER_SITE
            responses[status] = {"description": meaning, "content": _json(error_form.schema.__name__)}
            operation["security"] = [{"key": []}] if keys_required else []
    return document


def _reply_name(operation: Json) -> str:
    target: str = operation["responses"]["200"]["content"]["application/json"]["schema"]["$ref"]
    return target.rpartition("/")[2]


def _json(name: str) -> Json:
    return {"application/json": {"schema": reference(name)}}
