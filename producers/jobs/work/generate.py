"""A language model's answer to each row."""

import math
from collections.abc import Sequence
from typing import Any

from busload.errors import BusloadError, InvalidRequest, ItemError, JobError, RequestFailed
from busload.kinds.generate import Completion
from busload.producers.jobs.readers.rows import InputRow
from busload.producers.jobs.sender import BulkSender
from busload.producers.jobs.work.base import Work
from busload.producers.jobs.work.forms import AnswerForm
from busload.producers.jobs.writers.base import OutputRow
from busload.wire.models import ModelInfo

_OFF_FORM = {"answer_cut", "bad_answer", "constraint_ignored"}


class GenerateWork(Work):
    """Besides a body's fields, it takes `chat` and `system`.

    A prompt has `system`, then the form's instruction, and then the row. All that rows share is therefore a
    prefix, which a worker computes once.
    """

    kind = "generate"
    max_rows_in_segment = 1  # a chat is a request of its own

    def __init__(self, options: dict[str, Any], form: AnswerForm) -> None:
        if options["system"] is not None and options["chat"] is False:
            raise InvalidRequest("a system message needs a chat; drop --system or --no-chat", param="system")
        self._form = form
        self._extras = dict(form.extras)
        self._overrides: dict[str, Any] = {}
        self._instruction_role = "system"
        self.columns = form.columns
        stop = options.get("stop")
        options["stop"] = [stop] if isinstance(stop, str) else list(stop or ()) or None
        given = {name: value for name, value in options.items() if value is not None}
        super().__init__({**form.fields, **given, "instruction": form.instruction})

    def reusable(self, earlier: dict[str, Any]) -> set[bool | None]:
        """A higher `max_tokens` changes no answer that had ended by itself."""
        if not (changed := self._changed_since(earlier)):
            return {False, True}
        has_room = self.options.get("max_tokens", math.inf) >= earlier.get("max_tokens", math.inf)
        return {False} if changed == {"max_tokens"} and has_room else set()

    async def begin(self, sender: BulkSender, model: ModelInfo) -> None:
        """Try a row, and give up what the model refuses for as long as the job can do without it."""
        await super().begin(sender, model)
        usual = self._form
        while failure := await self._try_a_row():
            is_off_form = failure.code in _OFF_FORM
            if (is_off_form or failure.param == "structured_outputs") and self._form.substitute:
                self._form = self._form.substitute
                self._overrides = dict(self._form.fields)
            elif is_off_form:  # in either form, so something else is at fault, and each row will say what
                self._form, self._overrides = usual, {}
                break
            elif not self._do_without(failure.param):
                what = "chats (see --no-chat)" if failure.param == "messages" else "requests"
                raise JobError(f"{model.name!r} refuses this job's {what}: {failure.message}")
        self.options.setdefault("chat", True)

    def _do_without(self, param: str | None) -> bool:
        if param in self._extras:
            del self._extras[param]
        elif param != "messages" or "system" in self.options:
            return False
        elif self._form.instruction and self._instruction_role == "system":
            self._instruction_role = "user"  # some templates have no system role
        elif "chat" not in self.options:
            self.options["chat"] = False
        else:
            return False
        return True

    async def _try_a_row(self) -> BusloadError | None:
        """An answer that may be long is tried for only one token."""
        try:
            if self._form.is_short:
                self._form.cells(await self.ask_one(self._fields([self.sample])))
            else:
                await self.ask_one(self._fields([self.sample]) | {"max_tokens": 1})
        except RequestFailed as failure:
            return failure.items[0] if failure.items else failure
        except (InvalidRequest, ItemError) as refusal:
            return refusal
        return None

    def _fields(self, rows: Sequence[InputRow]) -> dict[str, Any]:
        (row,) = rows
        fields = self.options | self._extras | self._overrides
        system, instruction = fields.pop("system", None), fields.pop("instruction", None)
        if not fields.pop("chat", True) and row.messages is None:
            fields.pop("chat_template_kwargs", None)
            prompt = row.text if instruction is None else f"{instruction}\n\n{row.text}\n\nAnswer:\n"
            return fields | {"prompt": [prompt]}
        messages = row.messages or [{"role": "user", "content": row.text}]
        if instruction is not None:
            messages = _opened_with(instruction, self._instruction_role, messages)
        if system is not None:
            messages = _opened_with(system, "system", messages)
        return fields | {"messages": messages}

    def _read(self, row: InputRow, item: Completion) -> OutputRow | ItemError:
        try:
            return OutputRow(row, self._form.cells(item), item.finish_reason == "length")
        except ItemError as error:
            return error


def _opened_with(text: str, role: str, messages: list[Any]) -> list[Any]:
    """The chat with `text` at the start of its first message of this role. Many templates refuse a second."""
    for place, message in enumerate(messages):
        if isinstance(message, dict) and message.get("role") == role:
            content = message.get("content") or ""
            opened: Any = f"{text}\n\n{content}"
            if isinstance(content, list):
                opened = [{"type": "text", "text": f"{text}\n"}, *content]
            return [*messages[:place], message | {"content": opened}, *messages[place + 1 :]]
    return [{"role": role, "content": text}, *messages]
