"""Run tests in several processes at once. A broken capture can wedge the allocator, so a process ends at its
first failure, and a new one takes its other tests.
"""

import asyncio
import json
import time
from collections import deque
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.gpu.commands import Ended, run_module
from benchmarks.gpu.journal import JOURNAL, WANTED

_LEAST_SHARE = 8  # of a file's tests for a process, which takes seconds to start

PASSED_ALONE = "passed only when run again alone"
FAILURES = ("failed", "crashed")


class Outcome(NamedTuple):
    word: str
    detail: str = ""


async def run_tests(selection: Sequence[object], processes: int, deadline: float) -> dict[str, Outcome]:
    """By test. `selection` is pytest's arguments."""
    collect = (*selection, "--collect-only", "--continue-on-collection-errors")
    ended, outcomes = await _pytest(collect, None, deadline)
    if ended.status not in (0, 1) or not outcomes:
        return outcomes | {"pytest": Outcome("not collected", ended.last_lines)}
    tests = [test for test, outcome in outcomes.items() if outcome.word == "not run"]
    outcomes |= await _run_shares(_shares(tests, processes), processes, deadline)
    # The others may have taken the GPU's memory. Or it is a race, so the first failure stays in the report.
    failed = [test for test, outcome in outcomes.items() if outcome.word in FAILURES] if processes > 1 else []
    for test, outcome in (await _run_shares(_shares(failed, 1), 1, deadline)).items():
        if outcome.word == "passed":
            outcomes[test] = Outcome(PASSED_ALONE, outcomes[test].detail)
    return outcomes


def file_of(test: str) -> str:
    return test.partition("::")[0]


def _shares(tests: list[str], processes: int) -> list[list[str]]:
    size = max(_LEAST_SHARE, len(tests) // (2 * processes))
    files = [list(of_file) for _, of_file in groupby(tests, file_of)]
    return [each[first : first + size] for each in files for first in range(0, len(each), size)]


async def _run_shares(shares: list[list[str]], processes: int, deadline: float) -> dict[str, Outcome]:
    waiting, outcomes = deque(shares), {}

    async def take_turns() -> None:
        while waiting and time.monotonic() < deadline:
            share = waiting.popleft()
            outcomes.update(await _run_share(share, deadline))
            if rest := [test for test in share if test not in outcomes]:
                waiting.append(rest)  # at the back, so that one broken file cannot use up the time

    await asyncio.gather(*(take_turns() for _ in range(processes)))
    return outcomes


async def _run_share(share: list[str], deadline: float) -> dict[str, Outcome]:
    ended, outcomes = await _pytest([file_of(share[0]), "--exitfirst"], share, deadline)
    if not outcomes and ended.status is not None:
        return dict.fromkeys(share, Outcome("crashed", ended.last_lines))
    last = Outcome("cut short") if ended.status is None else Outcome("crashed", ended.last_lines)
    return {test: last if outcome.word == "running" else outcome for test, outcome in outcomes.items()}


async def _pytest(
    arguments: Sequence[object], wanted: list[str] | None, deadline: float
) -> tuple[Ended, dict[str, Outcome]]:
    with TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        variables = {JOURNAL: str(folder / "journal"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        (folder / "journal").touch()
        if wanted:
            (folder / "wanted").write_text(json.dumps(wanted))
            variables |= {WANTED: str(folder / "wanted"), "OMP_NUM_THREADS": "1"}
        ended = await run_module(
            *("pytest", "-p", "benchmarks.gpu.journal", "-p", "no:cacheprovider", "-q", "--tb=short"),
            *("--disable-warnings", f"--basetemp={folder / 'files'}", *arguments),
            deadline=deadline,
            **variables,
        )
        *lines, _unfinished = (folder / "journal").read_text().split("\n")
    return ended, {test: Outcome(word, detail) for test, word, detail in map(json.loads, lines)}
