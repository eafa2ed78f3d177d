"""busload beside the stock library at its best, on the same texts, with busload's answers checked."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import NamedTuple

import torch

from benchmarks.figures import Table
from benchmarks.kinds import Kind
from benchmarks.machine import ON_GPU
from benchmarks.plan import Plan, progress, sweep

STOCK = "the stock library"

Side = Callable[[list[str]], tuple[float, list]]  # gives its seconds, and the answers in order


class Setting(NamedTuple):
    dtype: str
    batch_size: int
    cudnn: bool = False  # its attention is torch's choice on some GPUs, and can be faster or much slower

    def __str__(self) -> str:
        return f"{self.dtype}, batches of {self.batch_size}" + (", cuDNN's attention" if self.cudnn else "")


def compare(
    plan: Plan, title: str, kind: Kind, ours: Mapping[str, Side], rounds: Iterator[list[str]], *, alone: bool
) -> Table:
    """`rounds` gives new texts each time. `alone` holds the stock library to one at a time."""
    trial = next(rounds)
    for side in ours.values():  # to warm it up
        side([trial[0][:20]])
    best, notes = _tune(kind, trial, alone)
    sides = {**ours, STOCK: partial(_stock, kind, best)}
    inputs = [next(rounds) for _ in range(plan.rounds)]
    played = plan.alternate({side: partial(_play, call, iter(inputs)) for side, call in sides.items()})

    rates = {side: [kind.work(answers) / seconds for seconds, answers in played[side]] for side in sides}
    table = Table.of(title, kind.unit, rates, *notes)
    table.chart = "none"
    progress(f"{title}, unchecked: " + "; ".join(f"{row.side}: {row.median:,.1f}" for row in table.rows))
    texts = [text for each in inputs for text in each]
    for side in ours:
        table[side].note = kind.check(side, texts, [answer for _, each in played[side] for answer in each])
    table[STOCK].note = str(best)
    return table


def timed(call: Callable[[list[str]], list], texts: list[str]) -> tuple[float, list]:
    """The answers are on the host, so a GPU has finished by then."""
    start = time.perf_counter()
    answers = call(texts)
    return time.perf_counter() - start, answers


def _tune(kind: Kind, texts: list[str], alone: bool) -> tuple[Setting, list[str]]:
    """One choice at a time, each with the best of those before."""

    @cache
    def trial(setting: Setting) -> float:
        _stock(kind, setting, [texts[0][:20]])  # to load it and warm it up
        seconds, answers = _stock(kind, setting, texts)
        return kind.work(answers) / seconds

    sizes = [1] if alone else sorted({min(size, len(texts)) for size in kind.batch_sizes})
    choices = {"dtype": kind.dtypes(), **({"cudnn": (False, True)} if ON_GPU else {}), "batch_size": sizes}
    best, notes = Setting(kind.dtypes()[0], sizes[len(sizes) // 2]), []
    for name, values in choices.items():
        settings = {value: best._replace(**{name: value}) for value in values}
        value, note = sweep(name.replace("_", " "), {v: partial(trial, each) for v, each in settings.items()})
        best = settings[value]
        notes.append(note)
    return best, notes


def _stock(kind: Kind, setting: Setting, texts: list[str]) -> tuple[float, list]:
    torch.backends.cuda.enable_cudnn_sdp(setting.cudnn)
    try:
        return timed(partial(kind.stock, setting.dtype, setting.batch_size), texts)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(False)  # as an engine in this process had it


def _play(side: Side, rounds: Iterator[list[str]]) -> tuple[float, list]:
    return side(next(rounds))
