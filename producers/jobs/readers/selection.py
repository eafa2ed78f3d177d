"""Which of a file's columns a job reads, and how their cells become a row. Every reader shares these."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import orjson

from busload.errors import JobError
from busload.producers.jobs.columns import ID, Column, plain, tagged, to_json, to_text
from busload.producers.jobs.readers.rows import PLACEHOLDER, InputOptions, InputRow, RowId, fold
from busload.wire.limits import MAX_TEXT_CHARS

MESSAGES = "messages"


@dataclass
class ParsedFile:
    """What a reader makes of a file, whatever its format. With no arguments, it is an empty one."""

    rows: Callable[[], Iterator[InputRow]] = lambda: iter(())  # each call begins at the first
    layout: dict[str, object] = field(default_factory=dict)  # a resumed job must find the same
    notes: list[str] = field(default_factory=list)  # what was guessed, for the user to check
    kept: list[Column] = field(default_factory=list)  # the columns that rows carry to the output
    length: int = 0  # the last row's `line`, near enough; a reader sets it if that is no line of the file


class Selection:
    """The columns of the text, of the id and of `--keep`, each as the file spells it.

    `samples` has some values of each column. They tell which one holds the text, if no flag does.
    """

    def __init__(
        self, names: Sequence[str], samples: Mapping[str, Sequence[Any]], options: InputOptions
    ) -> None:
        self._names, self.options = names, options
        self._notes: list[str] = []
        self.id_column = None if options.id_column is None else self._find(options.id_column, "--id-column")
        self.kept = self._choose_kept()  # by their names in the output
        self._chat_column = None
        self._template = PLACEHOLDER.sub(lambda m: "{}" if m[1] else 2 * m[0][0], options.template or "")
        if options.template:
            self.text_columns = [self._find(name, "--template") for name in options.text_columns]
        elif options.column is not None:
            self.text_columns = [self._find(options.column or "text", "--column")]
        elif options.columns:
            self.text_columns = [self._find(name, "--columns") for name in options.columns]
        elif options.whole_row:
            self.text_columns = [self._find(name, "--columns") for name in names if name]
        elif options.takes_values:
            self.text_columns = [self._guess_value_column()]
        else:
            if options.takes_chats:
                self._chat_column = next((name for name in names if fold(name) == MESSAGES), MESSAGES)
            self.text_columns = [self._guess_text_column(samples)]
        if self.id_column is None and ID.name in map(fold, names):
            self._notes.append("ids are row numbers; pass --id-column id to keep the file's own")
        chat = [self._chat_column] if self._chat_column else []
        self.columns = list(dict.fromkeys([*self.text_columns, *chat, *self.kept.values()]))

    def parsed_file(self, rows: Callable[[], Iterator[InputRow]]) -> ParsedFile:
        """The reader's rows, with what has been settled here."""
        options = self.options
        layout: dict[str, object] = {"column": None, "id_column": self.id_column}
        if options.columns or options.whole_row:
            layout["columns"] = list(options.columns)
        elif not options.template:
            layout["column"] = self.text_columns[0]
        return ParsedFile(rows, layout, self._notes, [Column(name) for name in self.kept])

    def row(self, line: int, row_id: RowId | None, cells: Mapping[str, Any], raw: str) -> InputRow:
        """A record's row. `cells` has those of `columns` that it holds; `raw` is shown if it is bad."""
        make = self._row_of_value if self.options.takes_values else self._row_of_text
        try:
            row = self._checked(make(line, row_id, cells, raw))
            if self.kept:
                row.kept = {name: cells.get(column) for name, column in self.kept.items()}
                row.kept_size = len(to_json(row.kept))
        except orjson.JSONEncodeError:
            return InputRow.bad(line, row_id, raw, "it is nested too deeply")
        return row

    def _row_of_value(self, line: int, row_id: RowId | None, cells: Mapping[str, Any], raw: str) -> InputRow:
        value: Any
        if self.options.whole_row:
            value = cells
        elif missing := [name for name in self.text_columns if name not in cells]:
            return InputRow.bad(line, row_id, raw, f"it has no {missing[0]!r}")
        elif self._template:
            value = self._template.format(*(to_text(cells[name]) for name in self.text_columns))
        elif self.options.columns:  # the keys are spelled as in the flag, whatever the file's spelling
            value = {
                key: cells[name] for key, name in zip(self.options.columns, self.text_columns, strict=True)
            }
        else:
            value = cells[self.text_columns[0]]
        encoded = orjson.dumps(value, _for_task, orjson.OPT_PASSTHROUGH_DATACLASS)
        return InputRow(line, row_id, encoded.decode(), is_value=True)

    def _row_of_text(self, line: int, row_id: RowId | None, cells: Mapping[str, Any], raw: str) -> InputRow:
        column, chats = self.text_columns[0], self._chat_column
        if chats and not plain(cells.get(column)) and self._messages(cells.get(chats)):
            column = chats
        elif missing := [name for name in self.text_columns if name not in cells]:
            return InputRow.bad(line, row_id, raw, f"it has no {missing[0]!r}")
        if self._template:
            texts = [to_text(cells[name]) for name in self.text_columns]
            return InputRow(line, row_id, self._template.format(*texts) if any(texts) else "")
        value = plain(cells[column])
        # In a table a chat is a string of JSON, but so may a text be, in a column of another name.
        may_be_chat = self.options.takes_chats and (isinstance(value, list) or fold(column) == MESSAGES)
        if may_be_chat and (messages := self._messages(value)):
            return InputRow(line, row_id, to_json(messages).decode(), messages=messages)
        if isinstance(value, str):
            return InputRow(line, row_id, value)
        or_chat = " or a list of messages" if self.options.takes_chats else ""
        return InputRow.bad(line, row_id, raw, f"its {column!r} is not a string{or_chat}")

    def _checked(self, row: InputRow) -> InputRow:
        if row.error:
            return row
        if not row.text:
            return InputRow.bad(row.line, row.id, "", "the text is empty", "empty_input")
        if row.id == "":
            return InputRow.bad(row.line, None, row.text, "the id is empty")
        if len(row.text) > MAX_TEXT_CHARS and not (row.is_value or self.options.takes_long_texts):
            reason = f"the text has over {MAX_TEXT_CHARS:,} characters; to embed it, pass --chunk-tokens"
            return InputRow.bad(row.line, row.id, row.text, reason, "request_too_large")
        return row

    def _messages(self, cell: Any) -> list[Any] | None:
        value = plain(cell) if self.options.takes_chats else None
        try:
            value = orjson.loads(value) if isinstance(value, str) else value
        except ValueError:
            return None
        return value if isinstance(value, list) and value and isinstance(value[0], dict) else None

    def _choose_kept(self) -> dict[str, str]:
        kept = {}
        for column in (self._find(name, "--keep") for name in self.options.keep):
            if fold(column) != ID.name:
                kept[column] = column
            elif self.id_column in (None, column):
                # The output has an `id` anyway, so to keep the input's is to use it.
                self.id_column = kept[ID.name] = column
            else:
                raise JobError(f"--keep: {column!r} would clash with the id, which is {self.id_column!r}")
        return kept

    def _guess_text_column(self, samples: Mapping[str, Sequence[Any]]) -> str:
        if "text" in map(fold, self._names):
            return self._find("text", "--column")
        if self._chat_column and any(map(self._messages, samples.get(self._chat_column, ()))):
            return self._chat_column
        candidates = self._besides_id()
        if len(candidates) > 1:
            candidates = [name for name in candidates if any(isinstance(v, str) for v in samples[name])]
        if len(candidates) != 1:
            raise self._no_column("text", "name one with --column, or several in --template")
        self._notes.append(f"reading the column {candidates[0]!r}")
        return self._find(candidates[0], "--column")

    def _guess_value_column(self) -> str:
        for usual in ("input", "text"):
            if usual in map(fold, self._names):
                return self._find(usual, "--column")
        if len(candidates := list(filter(None, self._besides_id()))) != 1:
            raise self._no_column(
                "input", "name one with --column, several with --columns, or pass --whole-row"
            )
        self._notes.append(f"reading the column {candidates[0]!r}")
        return self._find(candidates[0], "--column")

    def _besides_id(self) -> list[str]:
        return [name for name in self._names if name != self.id_column and fold(name) != ID.name]

    def _find(self, wanted: str, flag: str) -> str:
        names = self._names
        matches = [name for name in names if name == wanted] or [n for n in names if fold(n) == fold(wanted)]
        if len(matches) > 1:
            raise JobError(f"several columns are named {wanted!r}; rename one, or spell it exactly in {flag}")
        if not matches:
            braces = ", where a plain brace is doubled" if flag == "--template" else ""
            raise self._no_column(wanted, f"name one with {flag}{braces}")
        return matches[0]

    def _no_column(self, wanted: str, advice: str) -> JobError:
        found = ", ".join(repr(name[:40]) for name in self._names[:20])
        found += ", ..." if self._names[20:] else ""
        return JobError(f"there is no {wanted[:40]!r} column (found: {found}); {advice}")


def _for_task(cell: Any) -> Any:
    """A number that neither a float nor 64 bits would hold exactly goes as the string of its digits."""
    if not isinstance(cell, Decimal):
        return tagged(cell) if isinstance(cell, bytes) else plain(cell)
    digits = format(cell, "f")
    return int(cell) if "." not in digits and -(2**63) <= cell < 2**64 else digits
