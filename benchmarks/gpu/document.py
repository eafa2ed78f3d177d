"""The report. It is written again whenever a part begins or ends, so it is whole at any moment."""

import getpass
import re
import socket
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.commands import ROOT
from benchmarks.gpu.testing import PASSED_ALONE, Outcome, file_of
from benchmarks.report import grid

_FOLDERS = re.compile(r"(?<![\w.:/~-])(?:\.\.|~)?/(?:[\w.@+=~-]+/)+")
_SHOWN_FAILURES, _SHOWN_LINES = 12, 30


class Section(NamedTuple):
    outcome: str
    text: str = ""
    is_good: bool = False


@dataclass
class Document:
    path: Path
    sections: dict[str, Section]  # by title
    opening: str = ""

    def put(self, title: str, section: Section) -> None:
        self.sections[title] = section
        self.write()

    def write(self) -> None:
        parts = ["# busload's GPU report", self.opening]
        if self.sections:
            parts.append(
                grid(["Part", "Outcome"], [(title, s.outcome) for title, s in self.sections.items()])
            )
        parts += [f"## {title}\n\n{section.text}" for title, section in self.sections.items() if section.text]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(anonymous("\n\n".join(filter(None, parts))) + "\n")


def anonymous(text: str) -> str:
    """Without the names of folders outside the project, of the user or of the host."""
    text = text.replace(f"{ROOT}/", "").replace(f"{Path.home()}/", "~/")
    text = _FOLDERS.sub("…/", text)
    names = {Path.home().name, socket.gethostname()}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.add(getpass.getuser())
    for name in sorted(names - {"", "busload"}, key=len, reverse=True):
        text = re.sub(rf"\b{re.escape(name)}\b", "…", text)
    return text


def verbatim(text: str) -> str:
    return "\n".join(["````text", *(line.rstrip() for line in text.strip("\n").splitlines()), "````"])


def section_of_tests(outcomes: dict[str, Outcome]) -> Section:
    by_file: dict[str, list[Outcome]] = {}
    for test, outcome in outcomes.items():
        by_file.setdefault(file_of(test), []).append(outcome)
    parts = [grid(["File", "Tests"], [(file, _tally(each)) for file, each in by_file.items()])]
    faults = [
        test for test, outcome in outcomes.items() if outcome.word not in ("passed", "skipped", "not run")
    ]
    # One fault often fails many tests, so each file's first comes before any file's second.
    firsts = {file_of(test): test for test in reversed(faults)}.values()
    faults.sort(key=lambda test: (outcomes[test].word == PASSED_ALONE, test not in firsts))
    for test in faults[:_SHOWN_FAILURES]:
        word, detail = outcomes[test]
        lines = [line[:300] for line in detail.splitlines()[-_SHOWN_LINES:]]
        parts += [f"`{test}`: {word}", *([verbatim("\n".join(lines))] if lines else [])]
    parts.append("\n".join(f"- `{test}`: {outcomes[test].word}" for test in faults[_SHOWN_FAILURES:]))
    is_good = all(outcome.word in ("passed", "skipped") for outcome in outcomes.values())
    return Section(_tally(list(outcomes.values())), "\n\n".join(filter(None, parts)), is_good)


def _tally(outcomes: list[Outcome]) -> str:
    return ", ".join(f"{count} {word}" for word, count in Counter(o.word for o in outcomes).most_common())
