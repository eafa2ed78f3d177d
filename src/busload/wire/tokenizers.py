"""A model's tokenizer as its workers publish it, for producers that have neither the model nor torch."""

import zlib
from collections.abc import Mapping
from typing import Self, TypeVar

from pydantic import BaseModel, ConfigDict

from busload.errors import InvalidRequest

_Prompt = TypeVar("_Prompt")


class TokenizerSpec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore")

    v: int = 1
    definition: str  # the JSON of the `tokenizers` library, with no padding or truncation
    split_special_tokens: bool = False  # whether "[SEP]" in a text is read as plain characters
    prompts: dict[str, str] = {}  # by name; one goes in front of the text
    default_prompt: str = ""
    extra_tokens: int = 0  # the most that the model adds beyond the tokenizer's own, as with a chat template

    def pack(self) -> bytes:
        return zlib.compress(self.model_dump_json().encode(), level=3)

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return cls.model_validate_json(zlib.decompress(packed))


def find_prompt(prompts: Mapping[str, _Prompt], name: str) -> _Prompt:
    if name not in prompts:
        raise InvalidRequest(
            f"this model has no such prompt_name (it has: {', '.join(sorted(prompts)) or 'none'}); "
            "give an embedding model one with `busload worker --prompt NAME=TEXT`",
            param="prompt_name",
        )
    return prompts[name]
