"""The stock model's logits for two probe texts, which check every path at load and audit it afterwards."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from busload.batching.scheduler.sequences import SequenceState
from busload.workers.engines.generation.adapters.adapter import apply_each
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.hardware.probe_length import affordable_tokens

# The distance between two rows of logits, as a part of their spread. int8's accuracy has a finer check.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15, torch.int8: 0.3}
DECODED = 3  # the last tokens of each text, which a check feeds one by one

_PROBE = (
    "A bus leaves the station when it is full, or when its time is up. Those who arrive later take the next "
    "one, and nobody is left waiting in the rain."
)
_PROBE_LENGTHS = (22, 9)
_AUDIT_LENGTH = 300  # past the end of a page, and past the length from which kernels split a context
_SPREAD = 16  # places along the long text


@dataclass(slots=True)
class Audit:
    """Passes between an engine and whoever audits it."""

    tokens: int  # what one costs
    requested: bool = False
    distance: float | None = None  # the result, from the step that has just run

    def take(self) -> float | None:
        result, self.distance = self.distance, None
        return result


def probe_texts(checkpoint: ModelCheckpoint) -> list[list[int]]:
    """Two short runs of tokens, of different lengths."""
    tokens = [token % checkpoint.vocabulary for token in checkpoint.encode(_PROBE)]
    long, short = (min(length, checkpoint.context - 1) for length in _PROBE_LENGTHS)
    return [tokens[:long], tokens[:1] + tokens[1 - short :]]


def distance(found: Tensor, expected: Tensor) -> float:
    """How far the worst row of logits is from the expected one, as a part of that row's spread."""
    banned = expected == -torch.inf
    found, expected = (rows.float().masked_fill(banned, 0) for rows in (found, expected))
    found, expected = (rows - rows.mean(-1, keepdim=True) for rows in (found, expected))
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).max())


def agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether rows of logits give the same distributions, up to rounding."""
    return distance(found, expected) <= TOLERANCES[dtype]


@dataclass(frozen=True)
class ProbeText:
    tokens: list[int]
    encoded: int = 0
    adapter: str = ""
    logits: dict[int, Tensor] = field(default_factory=dict)  # by the length of the beginning that they follow

    @classmethod
    def of(cls, checkpoint: ModelCheckpoint, tokens: list[int], adapter: str = "", prompt: int = 0) -> Self:
        """An encoder gets the first `prompt` tokens, or else half."""
        encoded = (prompt or len(tokens) // 2) if checkpoint.has_encoder else 0
        return cls([*tokens[:encoded], *checkpoint.start_tokens, *tokens[encoded:]], encoded, adapter)

    def sequence(self, blocks: Iterable[int]) -> SequenceState:
        return SequenceState(
            -1, 0, self.tokens, blocks=list(blocks), adapter=self.adapter, encoded=self.encoded
        )

    def stock_logits(self, model: Any, **options: Any) -> Tensor:
        """A row for each token that the decoder reads."""
        ids = torch.tensor([self.tokens], device=model.device)
        if self.encoded:
            ids, options["decoder_input_ids"] = ids[:, : self.encoded], ids[:, self.encoded :]
        logits: Tensor = model(ids, use_cache=False, **options).logits[0]
        return logits


class StockReference:
    """What the stock forward pass makes of a long text and a short one, each alone.

    `adapted` has the short one under each adapter's name, and under "" for the model itself. `windowed` has
    the logits that follow it when all but its last token are the prompt, as on the windowed path.
    """

    def __init__(self, checkpoint: ModelCheckpoint, model: Any) -> None:
        opening, short = probe_texts(checkpoint)
        length = min(affordable_tokens(model), checkpoint.context - 1)
        # In no order: where a text repeats itself, attending to the wrong place gives the right answer.
        rest = np.random.default_rng(0).choice(opening[1:] + short[1:], length).tolist()
        long = ProbeText.of(checkpoint, (opening + rest)[:length])
        self.audit_length = min(length, long.encoded + _AUDIT_LENGTH)
        places = np.linspace(long.encoded + 2, length, _SPREAD, dtype=int).tolist()
        self.adapted: dict[str, ProbeText] = {}
        for name in apply_each(checkpoint.adapters, model):
            self.adapted[name] = _answered(model, ProbeText.of(checkpoint, short, name), [])
            if not name:
                self.long = _answered(model, long, [*places, self.audit_length])
                self.windowed = self.adapted[""].logits[len(self.adapted[""].tokens)]
                if checkpoint.has_encoder:
                    whole = ProbeText.of(checkpoint, short, prompt=len(short) - 1)
                    self.windowed = whole.stock_logits(model)[-1]
        self.short = self.adapted[""]


def _answered(model: Any, text: ProbeText, ends: list[int]) -> ProbeText:
    ends = sorted({*ends, *range(len(text.tokens) - DECODED, len(text.tokens) + 1)})
    places = torch.tensor(ends, device=model.device) - 1 - text.encoded
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        logits = text.stock_logits(model, logits_to_keep=places)
    else:
        logits = text.stock_logits(model)[places]
    return replace(text, logits=dict(zip(ends, logits, strict=True)))
