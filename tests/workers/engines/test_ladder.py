import logging
from dataclasses import dataclass
from unittest.mock import Mock

import pytest
import torch

from busload.workers.engines.ladder import Checked, Ladder, Rung, WrongAnswers


@dataclass
class Path:
    distance: float = 0.0
    closed: bool = False

    def close(self):
        self.closed = True


def rung(path, dtype=None):
    return Rung("a path", lambda: Checked(path, "", path.distance, tolerance=0.1), dtype=dtype)


def test_a_path_that_fails_its_check_is_closed():
    wrong, right = Path(distance=1), Path()
    Ladder("model", [rung(wrong), rung(right)])
    assert (wrong.closed, right.closed) == (True, False)


@pytest.mark.parametrize("leave", [Ladder.descend, Ladder.demote, Ladder.close])
def test_a_path_that_is_left_is_closed(leave):
    first, second = Path(), Path()
    leave(Ladder("model", [rung(first, "float16"), rung(second, "float32")]))
    assert (first.closed, second.closed) == (True, False)


@pytest.mark.parametrize(
    ("error", "level"),
    [
        (NotImplementedError("it is not a BERT"), logging.INFO),
        (WrongAnswers("its answers differ"), logging.WARNING),
        (OSError("no space left"), logging.WARNING),
    ],
)
def test_a_rung_that_is_passed_over_is_a_warning_unless_it_does_not_apply(caplog, error, level):
    with caplog.at_level(logging.INFO, "busload"):
        Ladder("model", [Rung("fast", Mock(side_effect=error)), rung(Path())])
    assert [(record.levelno, str(error) in record.message) for record in caplog.records] == [(level, True)]


@pytest.mark.parametrize(
    "build",
    [lambda: torch.ones(1, dtype=torch.bool).softmax(0), lambda: torch.nn.Module()()],
    ids=["an operator", "a method"],
)
def test_what_torch_has_not_implemented_is_a_fault(build):
    with pytest.raises(NotImplementedError):
        build()
    assert Ladder("model", [Rung("fast", build), rung(Path())]).findings[0].applies
