"""A classifier's best label for each row."""

from dataclasses import asdict
from typing import Any, ClassVar

from busload.kinds.classify import Classification
from busload.producers.jobs.columns import TRUNCATED, Column
from busload.producers.jobs.readers.rows import InputRow
from busload.producers.jobs.work.base import Work
from busload.producers.jobs.writers.base import OutputRow

_LABEL = {"label": str, "score": float}


class ClassifyWork(Work):
    """With `top_n`, that many labels also go into the column `labels`."""

    kind = "classify"
    defaults: ClassVar = {"top_n": 1}

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(options)
        best = [Column(name, column_type) for name, column_type in _LABEL.items()]
        ranking = [Column("labels", [_LABEL])] if "top_n" in self.options else []
        self.columns = [*best, *ranking, TRUNCATED]

    def _read(self, row: InputRow, item: Classification) -> OutputRow:
        labels = [asdict(label) for label in item.labels]
        ranking = {"labels": labels} if "top_n" in self.options else {}
        return OutputRow(row, labels[0] | ranking, item.truncated)
