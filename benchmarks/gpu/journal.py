"""A pytest plugin that notes each event at once, so that a process that is killed leaves what it did."""

import json
import os
from pathlib import Path

import pytest

JOURNAL, WANTED = "GPU_TESTS_JOURNAL", "GPU_TESTS_WANTED"  # variables that name files


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        _note(report.nodeid, "not collected", report.longreprtext)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    if WANTED in os.environ:
        wanted = set(json.loads(Path(os.environ[WANTED]).read_text()))
        items[:] = [item for item in items if item.nodeid in wanted]


def pytest_collection_finish(session: pytest.Session) -> None:
    if session.config.option.collectonly:
        for item in session.items:
            _note(item.nodeid, "not run")


def pytest_runtest_logstart(nodeid: str) -> None:
    _note(nodeid, "running")


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        _note(
            report.nodeid, report.outcome, f"{report.longreprtext}\n{report.caplog}" if report.failed else ""
        )


def _note(test: str, outcome: str, detail: str = "") -> None:
    with Path(os.environ[JOURNAL]).open("a") as journal:
        print(json.dumps([test, outcome, detail.strip()]), file=journal)
