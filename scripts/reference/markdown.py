"""Tables and lists of names."""

from collections.abc import Iterable, Sequence


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(map(_line, [headings, ["---"] * len(headings), *rows]))


def names(each: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in each)


def _line(cells: Sequence[str]) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"
