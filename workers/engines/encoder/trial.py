"""The stock model's tokens and answers for a few probes, which every faster way must reproduce."""

import contextlib
import itertools
import logging
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sentence_transformers.base.model import BaseModel
from sentence_transformers.base.modules import Transformer

from busload.workers.engines.encoder.clipping import Clipper, Source
from busload.workers.engines.encoder.heads import Head
from busload.workers.engines.encoder.limits import longest_input, shortest_limit
from busload.workers.engines.encoder.paths import EncoderPath, PaddedPath
from busload.workers.engines.encoder.prompts import Prompt, Prompts
from busload.workers.engines.encoder.published import tokenizer_spec
from busload.workers.engines.encoder.tokens import (
    DirectTokenizer,
    EncoderTokenizer,
    StockTokenizer,
    Tokenized,
)
from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.hardware.reference import affordable_tokens
from busload.workers.engines.protocol import EngineOptions
from busload.workers.engines.weights import UnfitModel

log = logging.getLogger(__name__)

# Mixed lengths, two of them equal, with the case, spacing and scripts that tokenizers treat differently.
_PROBES = (
    "When does the bus leave?",
    "  Él dijo: «CAFÉ, 42 €»\n東京 🚌 ",
    "A bus leaves when it is full or when its time is up, and whoever comes late takes the next one. " * 2,
    "Tea",
    "When does the shop close?",
)
_MOST_PROBE_WORDS = 2**15
# Batches of 1, 2, 5 and many, as indices of the probes. The one after those above is long.
_CHECKED_BATCHES = ((0,), (5, 3), (0, 1, 2, 3, 4), (3, 0, 3, 3, 4, 3) * 3)


@dataclass(frozen=True)
class EncoderSpec:
    """What differs between the encoder engines."""

    output: str  # the feature that holds the answers
    texts_per_item: tuple[int, ...]  # 1 for a text, 2 for a pair, or both
    load: Callable[[EngineOptions], BaseModel]
    head: Callable[[Any], Head]


class Probe(NamedTuple):
    item: Tokenized
    answer: NDArray[np.float32]  # the stock model's


class Probes:
    """The probes that check a path and audit it. They outlive the stock model."""

    def __init__(self, checks: Sequence[Sequence[Probe]], audits: dict[Prompt, Sequence[Probe]]) -> None:
        """`checks` has the probes of each form of item, and `audits` those of each prompt."""
        self.width = len(checks[0][0].answer)
        self._checks = checks
        self._audits = {prompt: itertools.cycle(probes) for prompt, probes in audits.items()}
        self._next = {prompt: next(turns) for prompt, turns in self._audits.items()}
        # A lone logit may be near zero, so distances are measured against the usual size of an answer.
        self._size = np.mean([np.linalg.norm(probe.answer) for probes in checks for probe in probes])

    def check(self, path: EncoderPath) -> float:
        """The furthest that a path strays from the stock model. This also warms it up."""
        distances: list[float] = []
        for probes, indices in itertools.product(self._checks, _CHECKED_BATCHES):
            batch = [probes[index] for index in indices]
            distances += map(self.distance, batch, path.answer([probe.item for probe in batch]).rows)
        return float(np.max(distances))

    def distance(self, probe: Probe, found: NDArray[np.float32]) -> float:
        return float(np.linalg.norm(found - probe.answer) / self._size)

    def next_audit(self, prompt: Prompt) -> Probe:
        """The probe whose turn it is: one with that prompt, if items that share a batch must share it."""
        return self._next[self._key(prompt)]

    def rotate(self, prompt: Prompt) -> None:
        """Probes of different lengths take turns, and so ride in different places of a sorted batch."""
        self._next[self._key(prompt)] = next(self._audits[self._key(prompt)])

    def _key(self, prompt: Prompt) -> Prompt:
        return prompt if prompt in self._audits else next(iter(self._audits))


def _long_probe(words: int) -> str:
    """A text in which no stretch repeats, so that it shows which part of it was kept."""
    return " ".join(random.Random(0).choices(("a", "b", "one", "two", "seven", "buses"), k=words))


class Trial:
    def __init__(
        self, model: BaseModel, spec: EncoderSpec, name: str, prompts: Prompts, cores: CoreShare
    ) -> None:
        self._model = model
        self._spec = spec
        self._name = name
        self._prompts = prompts
        stock = StockTokenizer(model)
        self.clipper = self._checked_clipper(stock)
        self.tokenizer = self._fastest_tokenizer(stock)
        self.limit = self._document_limit(stock)
        self.packed_tokenizer = self._tokenizer_for_producers()
        self.one_prompt_a_batch = (
            self.tokenizer is stock
            or any(prompt.task for prompt in prompts.all)
            or not all(getattr(module, "include_prompt", True) for module in model.modules())
        )
        self.probes = self._answer_probes(stock, cores)

    def _answer_probes(self, stock: StockTokenizer, cores: CoreShare) -> Probes:
        path = PaddedPath(self._model, self._spec.output, stock, cores, pad=False)

        def answered(texts: Sequence[str], prompt: Prompt) -> list[Probe]:
            items = stock.tokenize(self._sources(texts), prompt)
            return list(map(Probe, items, path.answer(items).rows))

        words = itertools.islice(itertools.cycle(_PROBES[2].split()), affordable_tokens(self._model))
        texts = (*_PROBES, " ".join(words))
        default, *others = self._prompts.all
        routes = {prompt.task: prompt for prompt in others if prompt.task}
        probes = [probe for prompt in (default, *routes.values()) for probe in answered(texts, prompt)]
        if len({len(probe.answer) for probe in probes}) > 1:
            raise UnfitModel("its routes give vectors of different widths; serve each as a model of its own")
        checks = [probes[start : start + len(texts)] for start in range(0, len(probes), len(texts))]
        audits: dict[Prompt, Sequence[Probe]] = {default: checks[0][:-1]}
        if self.one_prompt_a_batch:
            audits |= {other: answered(_PROBES[:1], other) for other in others}
        return Probes(checks, audits)

    def _checked_clipper(self, stock: StockTokenizer) -> Clipper | None:
        if not (limit := longest_input(self._model)):
            return None
        with self._attempt("clipping long texts"):
            parts: list[Any] = [part for part in self._model.modules() if isinstance(part, Transformer)]
            if len({part.tokenizer.backend_tokenizer.to_str() for part in parts}) != 1:
                raise NotImplementedError("it has several tokenizers, or none of transformers'")
            clipper = Clipper(parts[0].tokenizer, limit)
            # A word of the probe takes four characters, on average.
            sources = self._sources(("Tea", _long_probe(min(clipper.shortest // 3, 4 * _MOST_PROBE_WORDS))))
            for prompt in {prompt.task: prompt for prompt in reversed(self._prompts.all)}.values():
                clipped = stock.tokenize(clipper.clip(sources, prompt.text), prompt)
                for ours, theirs in zip(clipped, stock.tokenize(sources, prompt), strict=True):
                    if (ours.ids, ours.type_ids) != (theirs.ids, theirs.type_ids) or len(theirs.ids) > limit:
                        raise NotImplementedError("it truncates in a way of its own")
            return clipper
        return None

    def _fastest_tokenizer(self, stock: StockTokenizer) -> EncoderTokenizer:
        sources = self._sources((*_PROBES, self._too_long()))
        with self._attempt("direct tokenising"):
            direct = DirectTokenizer(self._model, self._prompts.all, self.clipper)
            for prompt in self._prompts.all:
                if direct.tokenize(sources, prompt) != stock.tokenize(sources, prompt):
                    raise NotImplementedError("its tokens differ from the model's own preprocessing")
            return direct
        with self._attempt("a second tokenizer for bulky texts"):
            stock.set_bulky_apart()
        return stock

    def _document_limit(self, stock: StockTokenizer) -> int | None:
        """The most tokens of a document that are read, which can be fewer than the model states."""
        stated = longest_input(self._model)
        if shortest_limit(self._model) == stated:
            return stated
        prompt = self._prompts.named.get("document", self._prompts.default)
        item = stock.tokenize(self._sources([self._too_long()]), prompt)[0]
        return len(item.ids) if item.full_length > len(item.ids) else stated

    def _too_long(self) -> str:
        limit = longest_input(self._model) or shortest_limit(self._model) or 0
        return _long_probe(min(limit, _MOST_PROBE_WORDS) + 8)

    def _tokenizer_for_producers(self) -> bytes | None:
        with self._attempt("a tokenizer for chunking and /tokenize"):
            return tokenizer_spec(self._model, self.tokenizer, self._prompts, self._sources(_PROBES)).pack()
        return None

    def _sources(self, texts: Sequence[str]) -> list[Source]:
        return [(texts[0], text)[-count:] for count in self._spec.texts_per_item for text in texts]

    @contextlib.contextmanager
    def _attempt(self, what: str) -> Iterator[None]:
        """Any failure of a faster way, on any model, only means going on to the next one."""
        try:
            yield
        except Exception as error:
            reason = str(error).partition("\n")[0] or type(error).__name__
            log.info("%s runs without %s: %s", self._name, what, reason)
