"""The form that a job's answers take: free text, a label, or a schema's fields."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import orjson

from busload.errors import ItemError, JobError
from busload.kinds.generate import Completion
from busload.producers.jobs.columns import TRUNCATED, Column
from busload.producers.jobs.work.probability import RIVALS, probability_of
from busload.producers.jobs.work.schema import AnswerSchema

# A small model can repeat itself inside a string until its context is full.
_SCHEMA_MAX_TOKENS = 1024
_SPACE_TOKENS = 24  # llama.cpp's grammars allow whitespace after a value
_NO_THINKING: dict[str, Any] = {"chat_template_kwargs": {"enable_thinking": False}}
_to_json = partial(json.dumps, ensure_ascii=False)


class AnswerForm:
    """Free text. The other forms hold an answer to a constraint, and tell the model of it."""

    columns: Sequence[Column] = (Column("text", str), TRUNCATED)
    instruction: str | None = None
    is_short = False
    fields: Mapping[str, Any] = {}  # of the request's body; the job's own options go over them
    extras: Mapping[str, Any] = {}  # more of those, which are dropped if the model refuses them
    substitute: "AnswerForm | None" = None  # with the same columns, for a server that ignores this constraint

    def cells(self, answer: Completion) -> dict[str, Any]:
        """Raises `ItemError` if the answer is not of this form."""
        return {"text": answer.text}


class LabelForm(AnswerForm):
    """A `quoted` label is a JSON string: llama.cpp ignores a list of choices, but enforces a schema."""

    columns = (Column("label", str), Column("probability", float))
    is_short = True
    extras = _NO_THINKING | {"logprobs": RIVALS}

    def __init__(self, choices: Sequence[str], *, quoted: bool = False) -> None:
        if not all(isinstance(choice, str) and choice.strip() for choice in choices):
            raise JobError("--choices: each label must be a text that is not empty")
        labels = list(dict.fromkeys(choices))
        if len(labels) < 2:
            raise JobError("--choices takes two or more different labels, as in billing,bug,other")
        separator = "; " if any("," in label for label in labels) else ", "
        listing = f"{separator.join(labels[:-1])} or {labels[-1]}"
        self.instruction = f"You label texts. Reply with only the label: {listing}."
        # A model wants to begin with a capital. Denied that, it picks among tokens that it finds unlikely.
        spellings = {label: label for label in labels}
        for label in labels:
            spellings.setdefault(label[0].upper() + label[1:], label)
        self._is_quoted = quoted
        self._labels = {_to_json(text) if quoted else text: label for text, label in spellings.items()}
        # A token has at least a byte. A server may also count a leading space and the end token.
        most = max(len(text.encode(errors="replace")) for text in self._labels) + 2
        if quoted:
            schema = {"type": "string", "enum": list(spellings)}
            self.fields = {"structured_outputs": {"json": schema}, "max_tokens": most + _SPACE_TOKENS}
        else:
            choice = {"choice": list(spellings)}
            self.fields = {"structured_outputs": choice, "temperature": 0, "max_tokens": most}
            self.substitute = LabelForm(labels, quoted=True)

    def cells(self, answer: Completion) -> dict[str, Any]:
        _check_whole(answer)
        if (text := answer.text.strip() if self._is_quoted else answer.text) not in self._labels:
            raise _off_form("is none of the choices")
        probability = None
        if answer.logprobs and not answer.reasoning:  # or else they begin with those of its thinking
            probability = probability_of(text, self._labels, answer.logprobs)
        return {"label": self._labels[text], "probability": probability}


class SchemaForm(AnswerForm):
    extras = _NO_THINKING

    def __init__(self, schema: dict[str, Any]) -> None:
        self._schema = AnswerSchema(schema)
        self.columns = [Column(name, column_type) for name, column_type in self._schema.types.items()]
        self.instruction = f"Answer with JSON that fits this schema: {_to_json(schema)}"
        wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": self._schema.closed}}
        self.fields = {"response_format": wanted, "temperature": 0, "max_tokens": _SCHEMA_MAX_TOKENS}

    def cells(self, answer: Completion) -> dict[str, Any]:
        _check_whole(answer)
        try:
            return self._schema.cells(orjson.loads(answer.text))
        except orjson.JSONDecodeError:
            raise _off_form("is not JSON") from None
        except OverflowError:
            message = "the answer has an integer of over 64 bits; give the schema's a minimum and a maximum"
            raise ItemError(message, code="bad_answer") from None
        except ValueError as error:
            raise _off_form(str(error)) from None


def _check_whole(answer: Completion) -> None:
    if answer.finish_reason == "length":
        raise ItemError(
            "the answer was cut before its end; raise --max-tokens, drop --stop, "
            "or give a schema's strings a maxLength and its lists a maxItems",
            code="answer_cut",
        )


def _off_form(fault: str) -> ItemError:
    advice = "if the model is remote, check that its server enforces constraints"
    return ItemError(f"the answer {fault}; {advice}", code="bad_answer")
