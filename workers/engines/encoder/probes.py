"""The stock model's answers to a few texts, which check a path and audit it. They outlive that model."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from busload.workers.engines.encoder.paths import EncoderPath, PaddedPath
from busload.workers.engines.encoder.preprocessing import SAMPLES, Preprocessing
from busload.workers.engines.encoder.prompts import Prompt
from busload.workers.engines.encoder.tokens import Tokenized
from busload.workers.engines.ops.interface import Ops
from busload.workers.engines.weights import UnfitModel

# Batches of 1, 2, 5 and many, as indices of the samples. The one after those is long.
_CHECKED_BATCHES = ((0,), (5, 3), (0, 1, 2, 3, 4), (3, 0, 3, 3, 4, 3) * 3)
_BRIEF_CHECK = ((0, 3),)


class Probe(NamedTuple):
    item: Tokenized
    answer: NDArray[np.float32]


class Probes:
    def __init__(self, stock: PaddedPath, preprocessing: Preprocessing, longest: int) -> None:
        def answered(texts: Sequence[str], prompt: Prompt) -> list[Probe]:
            items = stock.tokenizer.tokenize(preprocessing.sources(texts), prompt)
            return list(map(Probe, items, stock.answer(items).rows))

        texts = (*SAMPLES, " ".join(itertools.islice(itertools.cycle(SAMPLES[2].split()), longest)))
        default, *others = preprocessing.prompts.all
        routes = {prompt.task: prompt for prompt in others if prompt.task}
        probes = [probe for prompt in (default, *routes.values()) for probe in answered(texts, prompt)]
        self.width = len(probes[0].answer)
        if any(len(probe.answer) != self.width for probe in probes):
            raise UnfitModel("its routes give vectors of different widths; serve each as a model of its own")
        # A lone logit may be near zero, so distances are measured against the usual size of an answer.
        self._size = np.mean([np.linalg.norm(probe.answer) for probe in probes])
        # One list for each route and form of item.
        self._checks = [probes[start : start + len(texts)] for start in range(0, len(probes), len(texts))]
        self._audits = dict.fromkeys(preprocessing.prompts.all, self._checks[0][:-1])
        if preprocessing.one_prompt_per_batch:
            self._audits |= {other: answered(SAMPLES[:1], other) for other in others}
        self._limit = preprocessing.limit

    def warm_up(self, ops: Ops, path: EncoderPath, items: int, tokens: int) -> None:
        """Ready a path for each batch within that budget, on every route, with an audit's probe on top."""
        routes = {probes[0].item.prompt.task: probes for probes in self._checks}
        longest_audit = max(len(probe.item.ids) for probes in self._audits.values() for probe in probes)

        def run_step(size: int) -> None:
            count = min(size, items + 1)
            lengths = [(size + index) // count for index in range(count)]
            for probes in routes.values():
                path.answer(list(map(_resized, itertools.cycle(probes), lengths)))

        ops.warm_up(run_step, min(tokens, items * (self._limit or tokens)) + longest_audit)

    def check(self, path: EncoderPath, *, briefly: bool = False) -> float:
        """The furthest that a path strays from the stock model. This also warms it up."""
        distances: list[float] = []
        for probes, indices in itertools.product(self._checks, _BRIEF_CHECK if briefly else _CHECKED_BATCHES):
            batch = [probes[index] for index in indices]
            distances += map(self.distance, batch, path.answer([probe.item for probe in batch]).rows)
        return float(np.max(distances))

    def distance(self, probe: Probe, found: NDArray[np.float32]) -> float:
        return float(np.linalg.norm(found - probe.answer) / self._size)

    def for_audit(self, number: int, prompt: Prompt) -> Probe:
        """One that may share a batch with that prompt. Probes of different lengths take turns."""
        return self._audits[prompt][number % len(self._audits[prompt])]


def _resized(probe: Probe, length: int) -> Tokenized:
    """Its tokens, cut or repeated."""
    item = probe.item
    times = -(-length // len(item.ids))
    return replace(item, ids=(item.ids * times)[:length], type_ids=(item.type_ids * times)[:length])
