"""What a benchmark gives back, and the file in which results are kept."""

from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import Literal

from pydantic import BaseModel


class Row(BaseModel):
    side: str
    samples: list[float]  # one for each round
    note: str = ""

    @property
    def median(self) -> float:
        return median(self.samples)


class Target(BaseModel):
    claim: str
    value: float
    bound: float
    at_most: bool = False
    style: Literal["times", "percent", "plain"] = "times"

    @property
    def met(self) -> bool:
        return self.value <= self.bound if self.at_most else self.value >= self.bound


class Table(BaseModel):
    title: str
    unit: str
    rows: list[Row]
    targets: list[Target] = []
    notes: list[str] = []
    chart: Literal["bars", "line", "none"] = "bars"

    @classmethod
    def of(cls, title: str, unit: str, samples: dict[str, list[float]], *notes: str) -> "Table":
        rows = [Row(side=side, samples=values) for side, values in samples.items()]
        return cls(title=title, unit=unit, rows=rows, notes=list(notes))

    def __getitem__(self, side: str) -> Row:
        return {row.side: row for row in self.rows}[side]

    def compare(
        self,
        ours: str,
        theirs: str,
        bound: float,
        *,
        at_most: bool = False,
        style: Literal["times", "percent"] = "times",
    ) -> None:
        """Set a target for the ratio of two sides' medians."""
        ratio = self[ours].median / self[theirs].median
        self.targets.append(
            Target(claim=f"{ours} against {theirs}", value=ratio, bound=bound, at_most=at_most, style=style)
        )

    def compare_with_peers(self, targets: Iterable[tuple[str, str, float]]) -> None:
        """Each is our side, how a peer's label begins, and the least ratio to the best such peer."""
        for ours, label, bound in targets:
            peers = [row for row in self.rows if row.side.startswith(label)]
            if peers and any(row.side == ours for row in self.rows):
                self.compare(ours, max(peers, key=lambda row: row.median).side, bound)
            else:
                self.notes.append(f"The target of {bound}× for {ours} against {label} is untested.")


class Result(BaseModel):
    date: str
    seconds: float
    quick: bool
    flags: str = ""  # that chose another device or model than the default
    hardware: str
    versions: dict[str, str]
    tables: list[Table]


class Results(BaseModel):
    version: int = 1
    benchmarks: dict[str, Result] = {}

    @classmethod
    def read(cls, path: Path) -> "Results":
        return cls.model_validate_json(path.read_bytes()) if path.exists() else cls()

    @classmethod
    def merge(cls, path: Path, name: str, result: Result) -> None:
        """Replace one benchmark's result in the file, and keep the others'."""
        results = cls.read(path)
        results.benchmarks[name] = result
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(results.model_dump_json(indent=1))
