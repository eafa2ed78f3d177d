"""A model's paths, fastest first. An engine runs on the first one that gives the stock model's answers.

Loading takes that rung, a failed audit moves down from it, and `busload doctor` walks down them all.
"""

import copy
import gc
import logging
import re
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Generic, Literal, Protocol, TypeVar

from busload.batching.audits import AuditSchedule
from busload.errors import ConfigurationError
from busload.workers.engines.failures import (
    TOO_LARGE,
    EngineBroken,
    first_line,
    is_fatal,
    is_out_of_memory,
    triton_remedy,
)

log = logging.getLogger(__name__)

_MISSING_OPERATOR = re.compile(r"aten::|not implemented for '")


class Closable(Protocol):
    def close(self) -> None: ...


Path = TypeVar("Path", bound=Closable)
Outcome = Literal["passed", "wrong", "unavailable"]


class WrongAnswers(Exception):
    """A path ran, and its answers were not the stock model's."""


class NoSafePath(EngineBroken):
    """Every rung has been ruled out."""

    def __init__(self, message: str, findings: "list[Finding]") -> None:
        super().__init__(message)
        self.findings = findings


def require_close(what: str, distance: float, tolerance: float) -> None:
    """`what` ends in "differ from ...". A distance that is not a number fails."""
    if not distance <= tolerance:
        raise WrongAnswers(f"{what} by {distance:.1%}")


def require_stock(distance: float, tolerance: float) -> None:
    require_close("its answers differ from the stock forward pass", distance, tolerance)


@dataclass(frozen=True)
class Checked(Generic[Path]):
    """A path that is ready to run, and how far its answers to the probes were from the stock model's."""

    path: Path
    description: str
    distance: float
    tolerance: float
    # Once the path is closed, this makes another of the same prepared model, and checks it briefly.
    reopen: "Callable[[], Checked[Path]] | None" = None

    @property
    def margin(self) -> float:
        """For later probes. Rounding changes with their batch-mates, so a narrow pass earns a wider one."""
        return max(self.tolerance, 2 * self.distance)


@dataclass(frozen=True)
class Rung(Generic[Path]):
    """Whatever `build` raises rules the rung out. Only `NotImplementedError`, "does not apply", is quiet."""

    name: str
    build: Callable[[], Checked[Path]]
    required: bool = False  # the user asked for it, so at load no other will do
    dtype: str | None = None  # where a model's rungs differ in it


@dataclass(frozen=True)
class Finding:
    """What came of trying a rung."""

    name: str
    outcome: Outcome
    reason: str | None = None
    distance: float | None = None
    applies: bool = True  # to this model on this device, so it is a fault if the rung is unavailable


class Ladder(Generic[Path]):
    """It closes every path that it is given and does not keep.

    Other threads may read `description` and `audits`; the rest belongs to the engine's thread.
    """

    def __init__(self, model: str, rungs: Iterable[Rung[Path]]) -> None:
        self.findings: list[Finding] = []
        self.audits = Counter(passed=0, failed=0)
        self.description = ""
        self._model = model
        self._rungs = list(rungs)  # the current one, and those below it
        self._current: Checked[Path] | None = None
        self._take_best_rung(at_load=True)
        self._schedule = AuditSchedule(time.monotonic())

    @property
    def path(self) -> Path:
        assert self._current, "it is closed, or no safe path is left"
        return self._current.path

    @property
    def rung(self) -> str:
        return self._rungs[0].name

    @property
    def dtype(self) -> str | None:
        return self._rungs[0].dtype

    @property
    def can_reopen(self) -> bool:
        return bool(self._current and self._current.reopen)

    def suspended(self) -> "Callable[[], Ladder[Path]]":
        """What makes a ladder on this rung, with the same ones below it, once this one has been closed."""
        assert self._current and self._current.reopen
        reopen, distance, margin = self._current.reopen, self._current.distance, self._current.margin
        other = copy.copy(self)
        other._current, other._rungs = None, list(self._rungs)
        other.findings, other.audits = list(self.findings), Counter(passed=0, failed=0)

        def reopened() -> Ladder[Path]:
            checked = reopen()
            if not checked.distance <= margin:
                checked.path.close()
            require_stock(checked.distance, margin)
            other._current = replace(checked, distance=distance, reopen=reopen)
            other.description = checked.description
            return other

        return reopened

    def audit_is_due(self, live_tokens: int, probe_tokens: int) -> bool:
        """To be asked once for each live batch."""
        return self._schedule.admit(time.monotonic(), live_tokens, probe_tokens)

    def passes_audit(self, distance: float) -> bool:
        """Count an audit. If it fails, the caller discards the batch and calls `fall_back`."""
        assert self._current
        passed = distance <= self._current.margin
        self.audits["passed" if passed else "failed"] += 1
        return passed

    def fall_back(self, distance: float) -> None:
        """Leave a path that failed an audit by `distance`. Raises `NoSafePath`."""
        name = self.rung
        self.findings[-1] = Finding(name, "wrong", f"it failed an audit by {distance:.1%}")
        failure = f"{self._model} failed an audit by {distance:.1%} as {name}"
        try:
            self.descend()
        except NoSafePath as error:
            raise NoSafePath(f"{failure}, and {error}", error.findings) from None
        log.error("%s; the batch is redone, and it now runs as %s", failure, self.description)

    def descend(self) -> None:
        """Move to the next rung that passes its check. Raises `NoSafePath`."""
        del self._rungs[0]
        self._change_path()

    def demote(self) -> None:
        """Put the rungs in the current dtype at the foot, and move to the best one now."""
        demoted = self.dtype
        self._rungs.sort(key=lambda rung: rung.dtype == demoted)
        self._change_path()

    def close(self) -> None:
        self._rungs.clear()  # they may hold a model
        self._leave_path()

    def _leave_path(self) -> None:
        left, self._current = self._current, None
        if left:
            left.path.close()

    def _change_path(self) -> None:
        self._leave_path()
        gc.collect()  # there may be no room for two models
        self._take_best_rung(at_load=False)

    def _take_best_rung(self, *, at_load: bool) -> None:
        reason = ""
        while self._rungs:
            rung = self._rungs[0]
            finding = self._try(rung, at_load)
            self.findings.append(finding)
            if finding.outcome == "passed":
                return
            del self._rungs[0]
            reason = f" (the last, {rung.name}: {finding.reason})"
            if rung.required:
                break
        raise NoSafePath(f"no safe path is left{reason}", self.findings)

    def _try(self, rung: Rung[Path], at_load: bool) -> Finding:
        try:
            checked = self._current = rung.build()
            require_stock(checked.distance, checked.tolerance)
        except Exception as error:
            self._leave_path()
            # At load, a bad setting is for the user to mend. Later, any path is better than none.
            if is_fatal(error) or (at_load and isinstance(error, ConfigurationError)):
                raise
            reason, applies = _reason(error), not _does_not_apply(error)
            if not (at_load and rung.required):  # which fails the load, with the same reason
                quiet = logging.INFO if at_load else logging.DEBUG
                level = logging.WARNING if applies else quiet
                log.log(level, "%s does not run as %s: %s", self._model, rung.name, reason)
            outcome: Outcome = "wrong" if isinstance(error, WrongAnswers) else "unavailable"
            return Finding(rung.name, outcome, reason, applies=applies)
        self.description = checked.description
        return Finding(rung.name, "passed", distance=checked.distance)


def _does_not_apply(error: Exception) -> bool:
    """torch and Triton raise `NotImplementedError` too, for an operator that they lack."""
    if not isinstance(error, NotImplementedError) or _MISSING_OPERATOR.search(str(error)):
        return False
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return not frame.f_globals["__name__"].startswith(("torch.", "triton."))


def _reason(error: Exception) -> str:
    if remedy := triton_remedy(error):
        return remedy
    if is_out_of_memory(error):
        return TOO_LARGE
    is_ours = isinstance(error, NotImplementedError | WrongAnswers)
    return first_line(error) if is_ours else f"{type(error).__name__}: {first_line(error)}"
