"""Results as Markdown, which reads well enough on a terminal too."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.figures import Result, Row, Table, Target


def summary(results: Mapping[str, Result]) -> str:
    """Every target in one table, with the machines that they were measured on."""
    rows = [
        [name, table.title, *_verdict(target)]
        for name, result in results.items()
        for table in result.tables
        for target in table.targets
    ]
    machines: dict[str, dict[str, str]] = {}
    for result in results.values():
        machines.setdefault(result.hardware, {}).update(result.versions)
    parts = (
        ["## Targets", grid(["Benchmark", "Measure", "Claim", "Measured", "Target", ""], rows)]
        if rows
        else []
    )
    for hardware, versions in machines.items():
        parts.append(f"On {hardware}. {', '.join(f'{name} {number}' for name, number in versions.items())}.")
    if any(result.quick for result in results.values()):
        parts.append("**This includes `--quick` runs, whose figures mean nothing.**")
    return "\n\n".join(parts) + "\n"


def section(name: str, heading: str, result: Result, images: Mapping[str, Path] | None = None) -> str:
    """`images` gives the chart of each table that has one, by title."""
    return f"## {heading}\n\n{body(name, result, images)}\n"


def body(name: str, result: Result, images: Mapping[str, Path] | None = None) -> str:
    command = f"python -m benchmarks {name}{result.flags}{' --quick' if result.quick else ''}"
    parts = [f"`{command}` took {result.seconds:.0f} s on {result.date}."]
    for table in result.tables:
        parts += [f"### {table.title}", _table(table)]
        if table.targets:
            parts.append("\n".join("- {}: {} (target: {}), {}".format(*_verdict(t)) for t in table.targets))
        if table.notes:
            parts.append(" ".join(table.notes))
        if images and table.title in images:
            parts.append(f"![{table.title}]({images[table.title]})")
    return "\n\n".join(parts)


def number(value: float) -> str:
    """To three significant digits, and never with an exponent."""
    if value == int(value):
        return f"{value:,.0f}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def _table(table: Table) -> str:
    columns = {
        "": [row.side for row in table.rows],
        table.unit: [number(row.median) for row in table.rows],
        "Range (rounds)": [_spread(row) for row in table.rows],
        "Notes": [row.note for row in table.rows],
    }
    used = {heading: cells for heading, cells in columns.items() if any(cells)}
    return grid(list(used), list(zip(*used.values(), strict=True)))


def _spread(row: Row) -> str:
    if len(row.samples) == 1:
        return ""
    return f"{number(min(row.samples))} to {number(max(row.samples))} ({len(row.samples)})"


def _verdict(target: Target) -> list[str]:
    def show(value: float) -> str:
        if target.style == "plain":
            return f"{value:.6g}"
        return f"{number(round(100 * value, 6))}%" if target.style == "percent" else f"{number(value)}×"

    bound = f"at {'most' if target.at_most else 'least'} {show(target.bound)}"
    return [target.claim, show(target.value), bound, "met" if target.met else "**missed**"]


def grid(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(headings, *rows, strict=True)]
    lines = [headings, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
