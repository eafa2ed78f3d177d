"""POST /v1/KIND, for each kind that follows nobody else's API. Its route is derived from its declaration."""

from dataclasses import asdict
from typing import Any, Literal, get_type_hints

from pydantic import create_model

from busload.kinds import MODEL_KINDS, AnyKind
from busload.producers.gateway.call import Call, InputUsage, input_usage
from busload.producers.gateway.http.api import Api
from busload.producers.gateway.http.schemas import body_schema
from busload.producers.gateway.synchronous import synchronous
from busload.wire.results import Json, Result

api = Api("Inference")

_WITH_OWN_ROUTES = ("embed", "generate", "rerank")


def _declare(kind: AnyKind) -> None:
    entry: Any = create_model(kind.item.__name__, index=int, **get_type_hints(kind.item))
    fields: Json = {
        "id": str,
        "object": Literal["list"],
        "model": str,
        "data": list[entry],
        "usage": InputUsage,
    }

    @synchronous(
        api,
        f"/v1/{kind.name}",
        name=kind.name,
        description=kind.summary,
        body=lambda: body_schema(kind.body, kind.example),
        response_model=create_model(f"{kind.name.capitalize()}Reply", **fields),
    )
    class KindCall(Call):
        items_field = kind.body.items_field

        def __init__(self, fields: Json) -> None:
            super().__init__(kind.body.parse(fields), fields)

        def reply(self, result: Result[Any]) -> Json:
            data = [{"index": index, **asdict(item)} for index, item in enumerate(result._values())]
            usage = input_usage(result.usage)
            return {"id": result.id, "object": "list", "model": result.model, "data": data, "usage": usage}


for _kind in MODEL_KINDS.values():
    if _kind.name not in _WITH_OWN_ROUTES:
        _declare(_kind)
