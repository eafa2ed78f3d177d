"""CSV that a spreadsheet opens as it is meant, and in which no cell runs as a formula."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from busload.producers.jobs.columns import TRUNCATED, to_text
from busload.producers.jobs.writers.base import OUTPUT, OutputRow, Writer

BOM = "\ufeff"  # without it, Excel reads UTF-8 as the system's code page
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
# Some spreadsheets skip spaces and control characters, and take the full-width signs for the plain ones.
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\ufeff]*[-=+@－＝＋＠]")
# Where the separator is a semicolon, a spreadsheet misses our quotes, and starts cells in mid-text. A sign
# there is guarded only before what could be a call, so that lists and underlines stay as they are.
_INNER_FORMULA = re.compile(r"""(?<=[;\t\r\n])(?=[ "]*(=[^=]|[-=+@][^;\t\r\n]{0,256}\w[(|]))""")


class CsvWriter(Writer):
    def opening(self) -> dict[str, bytes]:
        return {OUTPUT: (BOM + csv_record(column.name for column in self.columns)).encode()}

    def additions(self, rows: Sequence[OutputRow]) -> dict[str, bytes]:
        records = []
        for row in self._readable(rows):
            cells = row.cells()
            if TRUNCATED in self.columns:
                cells.setdefault(TRUNCATED.name, False)
            records.append(csv_record(cells.get(column.name) for column in self.columns))
        return {OUTPUT: "".join(records).encode()}


def csv_record(cells: Iterable[Any]) -> str:
    return ",".join(_field(to_text(cell)) for cell in cells) + "\r\n"


def _field(text: str) -> str:
    if not text or text.isidentifier() or _NUMBER.fullmatch(text):
        return text
    if _FORMULA.match(text):
        text = "'" + text
    return '"' + _INNER_FORMULA.sub("'", text).replace('"', '""') + '"'
