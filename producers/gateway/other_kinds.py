"""POST /v1/KIND, for each kind that follows nobody else's API. Its route is derived from its declaration."""

from typing import Any, Literal, get_type_hints

from pydantic import BaseModel, create_model

from busload.kinds import MODEL_KINDS, AnyKind
from busload.producers.gateway.call import Call, InputUsage, input_usage
from busload.producers.gateway.http.api import Api
from busload.producers.gateway.http.schemas import body_schema
from busload.producers.gateway.synchronous import synchronous
from busload.wire.results import Json

api = Api("Inference")

_WITH_OWN_ROUTES = ("embed", "generate", "rerank")


class _Listing(BaseModel):
    id: str
    object: Literal["list"]
    model: str
    usage: InputUsage


def _declare(kind: AnyKind) -> None:
    item_fields = get_type_hints(kind.item)
    entry: Any = create_model(kind.item.__name__, index=int, **item_fields)
    reply_model = create_model(f"{kind.name.capitalize()}Reply", __base__=_Listing, data=list[entry])

    @synchronous(
        api,
        f"/v1/{kind.name}",
        name=kind.name,
        description=kind.summary,
        body=lambda: body_schema(kind.body, kind.example),
        response_model=reply_model,
    )
    class KindCall(Call):
        items_field = kind.body.items_field

        def __init__(self, fields: Json) -> None:
            super().__init__(kind.body.parse(fields), fields)

        def reply(self, result: Json) -> Json:
            data = [
                {"index": index} | {name: getattr(item, name) for name in item_fields}
                for index, item in enumerate(map(kind.decode_item, result["items"]))
            ]
            head = {"id": result["id"], "object": "list", "model": result["model"]}
            return head | {"data": data, "usage": input_usage(result)}


for _kind in MODEL_KINDS.values():
    if _kind.name not in _WITH_OWN_ROUTES:
        _declare(_kind)
