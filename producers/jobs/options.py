"""The forms that a job's options come in: lists with commas, and texts that are kept in files."""

import csv
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import orjson
from pydantic import BaseModel

from busload.errors import JobError
from busload.kinds.generate.constraints import schema_of
from busload.producers.jobs.readers.source import Source, UnreadableInput, decoded
from busload.producers.jobs.work.forms import AnswerForm, LabelForm, SchemaForm

Schema = str | os.PathLike[str] | dict[str, Any] | type[BaseModel]  # a file, JSON, or the schema itself

_MAX_FILE_CHARS = 2**20


def listed(given: str | Sequence[str] | None, flag: str) -> list[str]:
    """The names in a list, or in a string with commas, where one that holds a comma is in double quotes."""
    if not isinstance(given, str):
        return list(given or ())
    try:
        names = next(csv.reader([given], skipinitialspace=True, strict=True))
    except csv.Error:
        raise JobError(f"{flag}: a quote is not closed, or a name holds a line break") from None
    return [name.strip() for name in names]


def template_text(given: str | os.PathLike[str] | None) -> str | None:
    """A template itself, or that in a path or in `@FILE`. Text that begins with `@` doubles it."""
    if isinstance(given, os.PathLike):
        return _text_in(os.fspath(given), "--template")
    if given is None or not given.startswith("@"):
        return given
    return given[1:] if given.startswith("@@") else _text_in(given[1:], "--template")


def answer_form(choices: str | Sequence[str] | None, schema: Schema | None) -> AnswerForm:
    if choices is not None and schema is not None:
        raise JobError("give --choices or --schema, not both; a schema can hold a label as an enum")
    if choices is not None:
        return LabelForm(listed(choices, "--choices"))
    return AnswerForm() if schema is None else SchemaForm(_schema_in(schema))


def _schema_in(given: Schema) -> dict[str, Any]:
    try:
        if isinstance(given, type):
            return schema_of(given)
        if isinstance(given, dict):
            text = orjson.dumps(given).decode()
        elif isinstance(given, str) and given.lstrip().startswith("{"):
            text = given
        else:
            text = _text_in(os.fspath(given).removeprefix("@"), "--schema")
        schema: dict[str, Any] = orjson.loads(text)
    except (ValueError, TypeError) as error:
        raise JobError(f"--schema: it is not JSON: {error}") from None
    return schema


def _text_in(path: str, flag: str) -> str:
    """A small file's text, without the last line's end. `--encoding` is the input's, and not this file's."""
    text = ""
    try:
        with ExitStack() as cleanup:
            source = Source(str(Path(path).expanduser()), Path(gettempdir()), cleanup, None)
            source.check_is_text()
            for line in source.lines():
                text += line
                if len(text) > _MAX_FILE_CHARS:
                    raise UnreadableInput(f"it has over {_MAX_FILE_CHARS:,} characters")
    except UnreadableInput as error:
        raise JobError(f"{flag}: {path}: {error.problem}; give a text file, saved as UTF-8") from None
    return (decoded(text) or "").removesuffix("\n")
