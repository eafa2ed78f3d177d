"""What `busload tune` prints."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from busload.batching.window.pace import Limits
from busload.workers.engines.protocol import EngineInfo, EngineOptions
from busload.workers.tuning.chart import Chart
from busload.workers.tuning.sweep import Point

TRUSTWORTHY_REQUESTS = 200


@dataclass(frozen=True)
class Report:
    kind: str
    options: EngineOptions
    info: EngineInfo
    points: Sequence[Point]
    best: Point | None
    target: float | None

    @property
    def title(self) -> str:
        return f"{self.options.model} ({self.info.description})"

    def as_json(self) -> str:
        best = self.best and {**_fields(self.best), "command": self._command(self.best.limits)}
        report = {
            "model": self.options.model,
            "engine": self.info.description,
            "recommended": best,
            "points": [_fields(point) for point in self.points],
        }
        return json.dumps(report, indent=2)

    def show(self, console: Console) -> None:
        requests = self.points[0].requests
        console.print(Text(self.title, "bold"), end="\n\n")
        console.print(self._table(), Text(), Chart(self.points, self.best, self.target).text())
        if requests < TRUSTWORTHY_REQUESTS:
            console.print(f"\nEach p99 rests on only {requests} requests; raise --seconds for steadier ones.")
        if best := self.best:
            console.print(
                f"\nRecommended, for {best.throughput:,.0f} items/s at a p99 of {best.p99 * 1000:.1f} ms:"
            )
            console.print(Text(f"  {self._command(best.limits)}", "bold"), soft_wrap=True)

    def _table(self) -> Table:
        rates = sorted({point.throughput for point in self.points})
        table = Table(title="p99 in ms, by the items/s offered (-: too many)", box=None)
        for heading in ("size", "tokens", "wait ms", "capacity/s", *(f"{rate:,.0f}/s" for rate in rates)):
            table.add_column(heading, justify="right")
        settings = {point.limits: point.capacity for point in self.points}
        for limits, capacity in settings.items():
            cells = {
                point.throughput: Text(f"{point.p99 * 1000:.1f}", "bold green" if point is self.best else "")
                for point in self.points
                if point.limits == limits
            }
            setting = (str(limits.size), str(limits.tokens), f"{limits.wait * 1000:g}", f"{capacity:,.0f}")
            table.add_row(*setting, *(cells.get(rate, "-") for rate in rates))
        return table

    def _command(self, limits: Limits) -> str:
        """The worker that was measured: the settings hold only for the same dtype, device and threads."""
        flags = {
            self.kind: self.options.model,
            "revision": self.options.revision,
            "dtype": self.options.dtype,
            "device": self.options.device,
            "threads": self.options.threads,
            "max-batch-size": limits.size,
            "max-batch-tokens": limits.tokens,
            "max-wait-ms": f"{limits.wait * 1000:g}",
        }
        words = [
            word for flag, value in flags.items() if value is not None for word in (f"--{flag}", str(value))
        ]
        for name, text in self.options.prompts.items():
            words += ["--prompt", f"{name}={text}"]
        trust = ["--trust-remote-code"] if self.options.trust_remote_code else []
        return shlex.join(["busload", "worker", *words, *trust])


def _fields(point: Point) -> dict[str, Any]:
    return {
        "max_batch_size": point.limits.size,
        "max_batch_tokens": point.limits.tokens,
        "max_wait_ms": round(point.limits.wait * 1000, 3),
        "capacity": round(point.capacity, 2),
        "throughput": round(point.throughput, 2),
        "p50_ms": round(point.p50 * 1000, 3),
        "p99_ms": round(point.p99 * 1000, 3),
        "requests": point.requests,
    }
