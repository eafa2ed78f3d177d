"""A model's paths, fastest first. An engine runs on the first one that gives the stock model's answers.

Loading takes that rung, a failed audit moves down from it, and `busload doctor` walks down them all.
"""

import gc
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from busload.batching.audits import AuditSchedule
from busload.errors import ConfigurationError
from busload.workers.engines.failures import EngineBroken, is_fatal, is_out_of_memory

log = logging.getLogger(__name__)

Path = TypeVar("Path")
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


@dataclass(frozen=True)
class Rung(Generic[Path]):
    name: str
    build: Callable[[], Checked[Path]]  # whatever it raises rules this rung out
    required: bool = False  # the user asked for it, so at load no other will do


@dataclass(frozen=True)
class Finding:
    """What came of trying a rung."""

    name: str
    outcome: Outcome
    reason: str | None = None
    distance: float | None = None


class Ladder(Generic[Path]):
    """Other threads may read `description` and `audits`; the rest belongs to the engine's thread."""

    def __init__(self, model: str, rungs: Iterable[Rung[Path]]) -> None:
        self.findings: list[Finding] = []
        self.audits = Counter(passed=0, failed=0)
        self.description = ""
        self._model = model
        self._rungs = list(rungs)  # the current one, and those below it
        self._take_best_rung(at_load=True)
        self._schedule = AuditSchedule(time.monotonic())

    @property
    def path(self) -> Path:
        return self._current.path

    @property
    def rung(self) -> str:
        return self._rungs[0].name

    def audit_is_due(self, live_tokens: int, probe_tokens: int) -> bool:
        """To be asked once for each live batch."""
        return self._schedule.admit(time.monotonic(), live_tokens, probe_tokens)

    def passes_audit(self, distance: float) -> bool:
        """Count an audit. If it fails, the caller discards the batch and calls `retreat`."""
        # Rounding changes with a probe's batch-mates, so a path that passed narrowly at load gets a margin.
        passed = distance <= max(self._current.tolerance, 2 * self._current.distance)
        self.audits["passed" if passed else "failed"] += 1
        return passed

    def retreat(self, distance: float) -> None:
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

    def demote(self, is_last_resort: Callable[[str], bool]) -> None:
        """Put the rungs so named, the current one among them, at the foot, and move to the best one now."""
        self._rungs.sort(key=lambda rung: is_last_resort(rung.name))
        self._change_path()

    def _change_path(self) -> None:
        del self._current
        # A worker hides what it has loaded from the collector, and there may be no room for two models.
        was_frozen = gc.get_freeze_count()
        gc.unfreeze()
        gc.collect()
        self._take_best_rung(at_load=False)
        if was_frozen:
            gc.freeze()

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
            level = logging.WARNING if finding.outcome == "wrong" else logging.INFO
            message = "%s does not run as %s: %s"
            log.log(level if at_load else logging.DEBUG, message, self._model, rung.name, finding.reason)
        raise NoSafePath(f"no safe path is left{reason}", self.findings)

    def _try(self, rung: Rung[Path], at_load: bool) -> Finding:
        try:
            checked = rung.build()
            require_stock(checked.distance, checked.tolerance)
        except WrongAnswers as error:
            return Finding(rung.name, "wrong", str(error))
        except Exception as error:
            # At load, a bad setting is for the user to mend. Later, any path is better than none.
            if is_fatal(error) or (at_load and isinstance(error, ConfigurationError)):
                raise
            return Finding(rung.name, "unavailable", _reason(error))
        self._current = checked
        self.description = checked.description
        return Finding(rung.name, "passed", distance=checked.distance)


def _reason(error: Exception) -> str:
    if is_out_of_memory(error):
        return "it does not fit in memory; use a smaller model or --dtype"
    first_line = str(error).partition("\n")[0]
    return first_line if isinstance(error, NotImplementedError) else f"{type(error).__name__}: {first_line}"
