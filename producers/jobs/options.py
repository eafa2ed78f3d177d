"""A job as it was asked for. Its options come as lists, as strings with commas, and as texts in files."""

import csv
import io
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
from pydantic import BaseModel

from busload.errors import JobError
from busload.kinds.generate.constraints import schema_of
from busload.producers.jobs.readers.rows import InputOptions
from busload.producers.jobs.work.base import Work
from busload.producers.jobs.work.forms import AnswerForm, LabelForm, SchemaForm

AnyPath = str | os.PathLike[str]
Schema = AnyPath | dict[str, Any] | type[BaseModel]  # a file, JSON, or the schema itself

_MAX_FILE_CHARS = 2**20


@dataclass
class JobSpec(InputOptions):
    input: str
    output: Path
    work: Work
    reuse: AnyPath | None = None
    model: str | None = None
    overwrite: bool = False
    restart: bool = False
    max_in_flight: int | None = None
    tenant: str | None = None
    chunk_tokens: int | None = None  # with those that the model adds to a text
    chunk_overlap: int | None = None

    def __post_init__(self) -> None:
        self.template = _template_in(self.template)
        self.keep = _names_in(self.keep, "--keep")
        self.columns = _names_in(self.columns, "--columns")
        self.takes_values = self.work.kind == "task"
        self.takes_chats = self.work.kind == "generate"
        self.takes_long_texts = self.chunk_tokens is not None
        super().__post_init__()
        if self.max_in_flight is not None and self.max_in_flight < 1:
            raise JobError("--max-in-flight must be 1 or more")
        if self.chunk_tokens is None:
            if self.chunk_overlap:
                raise JobError("--chunk-overlap needs --chunk-tokens")
        elif not isinstance(self.chunk_tokens, int) or self.chunk_tokens < 1:
            raise JobError("--chunk-tokens must be a whole number, 1 or more")
        elif not isinstance(overlap := self.chunk_overlap or 0, int) or not 0 <= overlap < self.chunk_tokens:
            raise JobError("--chunk-overlap must be a whole number, from 0 to less than --chunk-tokens")

    @property
    def chunks(self) -> dict[str, int] | None:
        return (
            {"tokens": self.chunk_tokens, "overlap": self.chunk_overlap or 0} if self.chunk_tokens else None
        )


def answer_form(choices: str | Sequence[str] | None, schema: Schema | None) -> AnswerForm:
    if choices is not None and schema is not None:
        raise JobError("give --choices or --schema, not both; a schema can hold a label as an enum")
    if choices is not None:
        return LabelForm(_names_in(choices, "--choices"))
    return AnswerForm() if schema is None else SchemaForm(_schema_in(schema))


def _names_in(given: str | Sequence[str] | None, flag: str) -> list[str]:
    """In a string with commas, a name that holds one is in double quotes."""
    if not isinstance(given, str):
        return list(given or ())
    try:
        return [name.strip() for name in next(csv.reader([given], skipinitialspace=True, strict=True))]
    except csv.Error:
        raise JobError(f"{flag}: a quote is not closed, or a name holds a line break") from None


def _template_in(given: AnyPath | None) -> str | None:
    """A template itself, or that in a path or in `@FILE`. Text that begins with `@` doubles it."""
    if isinstance(given, os.PathLike):
        return _text_in(os.fspath(given), "--template")
    if given is None or not given.startswith("@"):
        return given
    return given[1:] if given.startswith("@@") else _text_in(given[1:], "--template")


def _schema_in(given: Schema) -> Any:
    try:
        if isinstance(given, type):
            return schema_of(given)
        if isinstance(given, dict):
            return orjson.loads(orjson.dumps(given))
        if isinstance(given, str) and given.lstrip().startswith("{"):
            return orjson.loads(given)
        return orjson.loads(_text_in(os.fspath(given).removeprefix("@"), "--schema"))
    except (ValueError, TypeError) as error:
        raise JobError(f"--schema: it is not JSON: {error}") from None


def _text_in(path: str, flag: str) -> str:
    """A small file's text, without the last line's end. `--encoding` is the input's, and not this file's."""
    try:
        with Path(path).expanduser().open("rb") as file:
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek())).read(_MAX_FILE_CHARS + 1)
    except (OSError, UnicodeError) as error:
        raise JobError(f"{flag}: {path}: {error}; give a text file, saved as UTF-8") from None
    if len(text) > _MAX_FILE_CHARS or "\0" in text:
        raise JobError(f"{flag}: {path}: it is binary data, or has over {_MAX_FILE_CHARS:,} characters")
    return text.removesuffix("\n")
