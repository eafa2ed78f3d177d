"""A models file: TOML, with a table for each name. Its errors give a line, and quote no value."""

import difflib
import json
import os
import re
import tomllib
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from busload.errors import ConfigurationError
from busload.kinds import KINDS, MODEL_KINDS, AnyKind
from busload.settings.model import GOES_WITH, ModelSettings, first_complaint, fits

MAX_BYTES = 2**20

_SETTINGS = ModelSettings.model_fields.keys() - {"kind", "source", "name"}
_KEYS = _SETTINGS | KINDS.keys()
_FORM = 'give each model a table, such as [models.search], with a line such as embed = "MODEL"'
_SYNTAX_ADVICE = {
    "Invalid value": 'text goes in straight quotes, as in "2GiB", and true and false are in lower case',
    "Cannot overwrite a value": "this key is given twice",
    "Unescaped '\\' in a string": "a text with backslashes goes in single quotes",
    "Expected ']' at the end of a table declaration": 'put such a name in quotes: [models."org/name"]',
}


class _Fault(Exception):
    def __init__(self, cause: str, *keys: str) -> None:
        self.cause, self.keys = cause, keys


class ModelsFile:
    def __init__(
        self, path: Path, defaults: Callable[[AnyKind], dict[str, Any]], process_keys: Collection[str]
    ) -> None:
        self._path, self._defaults, self._process_keys = path, defaults, process_keys

    def read(self, beside: Sequence[ModelSettings]) -> list[ModelSettings]:
        """Its models, none of which may have the name of one `beside` them. Raises `ConfigurationError`."""
        text = self._text()
        models: list[ModelSettings] = []
        try:
            for name, table in self._tables(self._parse(text)).items():
                model = self._model(name, table)
                if shared := model.shared_name([*beside, *models]):
                    raise _Fault(f"two {model.kind.name} models are named {shared!r}", "models", name)
                models.append(model)
        except _Fault as fault:
            raise self._refusal(line_of(text, fault.keys), fault.cause) from None
        return models

    def _text(self) -> str:
        try:
            with self._path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
            if len(content) > MAX_BYTES:
                raise ConfigurationError(f"{self._path} is over 1 MiB, so it is hardly a models file")
            return re.sub("\r\n?", "\n", content.decode(json.detect_encoding(content)))
        except OSError as error:
            raise ConfigurationError(f"cannot read the models file {self._path}: {error.strerror}") from None
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise self._refusal(line, "this is not UTF-8; save the file as that") from None

    def _parse(self, text: str) -> dict[str, Any]:
        try:
            return tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise self._refusal(*_syntax_fault(text, str(error))) from None

    def _tables(self, document: dict[str, Any]) -> dict[str, Any]:
        for key in document:
            if key != "models":
                cause = self._of_the_process(key) or f"{key[:48]!r} is outside [models.NAME]; {_FORM}"
                raise _Fault(cause, key)
        tables = document.get("models")
        if not (tables and isinstance(tables, dict)):
            raise _Fault(f"it lists no model; {_FORM}", *document)
        return tables

    def _model(self, name: str, table: object) -> ModelSettings:
        if not isinstance(table, dict):
            raise _Fault(f"{name[:48]!r} is not a table; {_FORM}", "models", name)
        kind = self._kind(name, table)
        for key, value in table.items():
            if complaint := _misfit(key, value, kind):
                raise _Fault(complaint, "models", name, key)
        settings = self._defaults(kind)
        usual_url = settings.get("backend_url")
        if usual_url and table.get("backend_url") not in (None, usual_url.get_secret_value()):
            del settings["backend_api_key"]  # it is the key of the flags' server, and must go to no other
        settings |= table
        source = table[kind.name].strip()
        if kind.name in MODEL_KINDS and not settings.get("backend_url"):
            source = self._locate(source)
        try:
            model = ModelSettings(**settings | {"kind": kind, "source": source, "name": name})
        except ValidationError as error:
            key, complaint = first_complaint(error)
            if key:
                raise _Fault(f"{key}: {complaint}", "models", name, key) from None
            raise _Fault(complaint, "models", name) from None
        except ConfigurationError as error:
            raise _Fault(error.message, "models", name) from None
        if "adapter" not in table:
            return model
        adapters = {adapter: self._locate(folder) for adapter, folder in model.adapter.items()}
        return model.model_copy(update={"adapter": adapters})

    def _kind(self, name: str, table: dict[str, Any]) -> AnyKind:
        for key in table:
            if key not in _KEYS:
                cause = self._of_the_process(key) or _unknown(name, key, table[key])
                raise _Fault(cause, "models", name, key)
        kinds = [key for key in table if key in KINDS]
        if not name.strip():
            raise _Fault(f"a model needs a name; {_FORM}", "models", name)
        if not kinds:
            raise _Fault(f"{name!r} needs one of the keys {', '.join(KINDS)}", "models", name)
        if len(kinds) > 1:
            complaint = f"{name!r} has both {kinds[0]} and {kinds[1]}; give each model its own table"
            raise _Fault(complaint, "models", name, kinds[1])
        return KINDS[kinds[0]]

    def _of_the_process(self, key: str) -> str | None:
        if key in self._process_keys:
            return f"{key} is a setting of the whole worker; pass it as --{key.replace('_', '-')}"
        return None

    def _locate(self, source: str) -> str:
        """A folder is relative to the file. Anything else is an id on the hub."""
        source = os.path.expanduser(source)  # noqa: PTH111
        folder = self._path.absolute().parent / source
        is_folder = source.startswith(".") or os.path.isdir(folder)  # noqa: PTH112 (never raises)
        return str(folder) if is_folder else source

    def _refusal(self, line: int, cause: str) -> ConfigurationError:
        return ConfigurationError(f"{self._path}, line {line}: {cause}")


def _syntax_fault(text: str, message: str) -> tuple[int, str]:
    """The line and the cause. tomllib has both only in its message."""
    cause = message.partition(" (at ")[0]
    advice = _SYNTAX_ADVICE.get(cause)
    line = text.rstrip().count("\n") + 1
    if place := re.search(r"\(at line (\d+), column (\d+)\)$", message):
        line, column = map(int, place.groups())
        character = text.split("\n")[line - 1][column - 1 : column]
        if not character.isascii():  # a word processor's quote or space looks like the plain one
            advice = f"column {column} has a {unicodedata.name(character, 'special character').lower()}"
    return line, f"this is not TOML ({cause})" + (f"; {advice}" if advice else "")


def _unknown(name: str, key: str, value: object) -> str:
    if key == "name":
        return "a model has the name of its table; write [models.NAME]"
    similar = difflib.get_close_matches(key[:48].lower().replace("-", "_"), _KEYS, n=1)
    is_misspelt_table = similar in (["prompt"], ["adapter"])
    if not is_misspelt_table and (dotted := _dotted_name(f"{name}.{key}", value)):
        return f'a name with a dot goes in quotes: [models."{dotted}"]'
    advice = f"did you mean {similar[0]}?" if similar else "the keys are the worker's flags, with underscores"
    return f"unknown key {key[:48]!r}; {advice}"


def _dotted_name(name: str, table: object) -> str | None:
    """The whole name of a model, if TOML has split it into nested tables."""
    while isinstance(table, dict) and table:
        if table.keys() & KINDS:
            return name
        key, table = next(iter(table.items()))
        name += f".{key}"
    return None


def _misfit(key: str, value: object, kind: AnyKind) -> str | None:
    """What pydantic would let through."""
    if key == kind.name:
        return None if isinstance(value, str) and value.strip() else f'write {key} = "WHAT TO SERVE"'
    if isinstance(value, bool) and ModelSettings.model_fields[key].annotation is not bool:
        return f"{key} is not a matter of true or false"
    if not fits(key, kind):
        return f"{key} goes with {' or '.join(other.name for other in GOES_WITH[key])}, not {kind.name}"
    return None


def line_of(text: str, keys: Sequence[str]) -> int:
    """Where a valid document first gives these nested keys. tomllib tells no places, so it reads prefixes."""
    lines = text.split("\n")
    # A statement can begin only at these, though some may be inside a long string or array.
    cuts = [number for number, line in enumerate(lines) if "=" in line or line.lstrip().startswith("[")]

    def is_given_before(index: int) -> bool:
        for cut in cuts[index:]:
            with suppress(tomllib.TOMLDecodeError):
                return _holds(tomllib.loads("\n".join(lines[:cut])), keys)
        return True

    after = bisect_left(range(len(cuts)), True, key=is_given_before)
    return cuts[after - 1] + 1 if after else 1


def _holds(table: Any, keys: Sequence[str]) -> bool:
    for key in keys:
        if key not in table:
            return False
        table = table[key]
    return True
