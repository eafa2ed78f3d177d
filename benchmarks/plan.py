"""How long to measure, and how the sides take turns."""

import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

K = TypeVar("K")
T = TypeVar("T")

BUILD = Path(__file__).parents[1] / "build" / "benchmarks"
DTYPES = ("default", "float32", "int8")


@dataclass(frozen=True)
class Plan:
    folder: Path  # for this benchmark's logs and files; emptied before it runs
    rounds: int = 3
    quick: bool = False  # only show that the benchmark works
    peers: Mapping[str, str] = field(default_factory=dict)  # base URLs, by label
    peer_model: str | None = None
    dtypes: Sequence[str] = DTYPES  # busload's sides, where a benchmark has one for each
    models: Sequence[str] = ()  # of `stock`; none means all
    flags: str = ""  # that chose the device and the models

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def seconds(self, full: float) -> float:
        return self.size(full, 0.3)

    def for_long_rounds(self) -> "Plan":
        """Two rounds for every three, where one takes a minute or more."""
        return replace(self, rounds=math.ceil(2 * self.rounds / 3))

    def alternate(self, sides: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
        """Each side once a round. The order is reversed each time, so that a drifting host favours none."""
        samples: dict[str, list[T]] = {side: [] for side in sides}
        for number in range(self.rounds):
            for side in reversed(list(sides)) if number % 2 else sides:
                progress(f"round {number + 1} of {self.rounds}: {side}")
                samples[side].append(sides[side]())
        return samples


def chosen(flag: str, default: str) -> str:
    """The device or a model. Each benchmark has a new process, so there these are constants."""
    return os.environ.get(f"BENCHMARK_{flag.upper()}", default)


def choose(flag: str, value: str) -> None:
    """For the processes that start from now on."""
    os.environ[f"BENCHMARK_{flag.upper()}"] = value


def sweep(what: str, trials: Mapping[K, Callable[[], float]]) -> tuple[K, str]:
    """The setting with the highest rate in one short trial each, and a note that lists them all."""
    progress(f"finding the best {what}")
    rates = {setting: trial() for setting, trial in trials.items()}
    listing = "; ".join(f"{setting}: {rate:,.0f}" for setting, rate in rates.items())
    return max(rates, key=rates.__getitem__), f"Sweep of {what}, one short trial each: {listing}."


def progress(message: str) -> None:
    print(f"  {message}", file=sys.stderr, flush=True)
