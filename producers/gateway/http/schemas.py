"""The parts that the schemas of bodies are built from. Each starts from the model that validates it."""

from typing import Annotated

from pydantic import BaseModel, Field

from busload.wire.bodies import Body
from busload.wire.results import Json

REF = "#/components/schemas/{model}"

TEXT = {"type": "string"}
FLAG = {"type": "boolean", "default": False}
_NULL = {"type": "null"}
_NOTES = ("title", "description", "default")

# A caller's own labels on a batch or a response, within OpenAI's limits.
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16, fail_fast=True),
]


def reference(name: str) -> Json:
    return {"$ref": REF.format(model=name)}


def parameter(place: str, name: str, schema: Json, description: str) -> Json:
    return {"in": place, "name": name, "schema": schema, "description": description}


def properties_of(model: type[BaseModel]) -> Json:
    properties: Json = model.model_json_schema(ref_template=REF)["properties"]
    return properties


def fields_of(body: type[Body]) -> Json:
    """Its own, and the others that it accepts."""
    model = TEXT | {"description": "Unset: the default model of this kind."}
    return properties_of(body) | body.other_fields() | {"model": model}


def body_schema(body: type[Body], example: Json | None = None, **changed_fields: Json) -> Json:
    required = [name for name, field in body.model_fields.items() if field.is_required()]
    return object_schema(fields_of(body) | changed_fields, *required, example=example)


def object_schema(fields: Json, *required: str, example: Json | None = None) -> Json:
    """An optional field may also be null, and a required one may not."""
    properties = {name: _nullable(field, name not in required) for name, field in fields.items()}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | {"required": list(required)} | ({"examples": [example]} if example else {})


def _nullable(field: Json, nullable: bool) -> Json:
    notes = {key: field[key] for key in _NOTES if field.get(key) is not None}
    rules = {key: rule for key, rule in field.items() if key not in _NOTES}
    if not rules:
        return field
    forms = [form for form in (rules["anyOf"] if rules.keys() == {"anyOf"} else [rules]) if form != _NULL]
    forms += [_NULL] if nullable else []
    return notes | (forms[0] if len(forms) == 1 else {"anyOf": forms})
