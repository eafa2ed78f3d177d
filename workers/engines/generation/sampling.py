"""Choosing each answer's next token, with its own parameters, for a whole batch at once.

On a GPU, `sample` only queues work, and `Samples.read` is a step's one wait for the device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from busload.batching.scheduler.drafter import Draft
from busload.workers.engines.generation.answer import LOWEST_LOGPROB, Answer, SampledToken
from busload.workers.engines.generation.penalties import Penalties
from busload.workers.engines.hardware.devices import download, upload
from busload.workers.engines.ops.interface import Numbers, Ops
from busload.workers.engines.ops.sampling import NO_MASK, NO_TOKEN, ROW, Batch, apply_masks
from busload.workers.engines.ops.sampling_check import check_choose

_NO_MASKS = np.empty((0, 0), np.uint8)


@dataclass(frozen=True, slots=True)
class Samples:
    """A batch's next tokens, on their way to the host."""

    tokens: Tensor  # on the device: one for each row, or a negative number where it is not a distribution
    # The tokens; then, for each row in `_top_counts`, its ids and their log probabilities.
    _numbers: Callable[[], NDArray[Any]]
    _top_counts: dict[int, int]  # for the rows that ask for log probabilities, how many of the top ones

    def read(self) -> list[SampledToken | None]:
        """A token for each row, or None where the row is not a distribution."""
        numbers, count = self._numbers(), self.tokens.shape[0]
        tokens = numbers[:count].astype(np.int64).tolist()
        choices = [None if token == NO_TOKEN else SampledToken(token) for token in tokens]
        if self._top_counts:
            ids, values = numbers[count:].reshape(2, len(self._top_counts), -1)
            rows = zip(self._top_counts.items(), ids.astype(np.int64).tolist(), values.tolist(), strict=True)
            for (row, top), row_ids, row_values in rows:
                if choices[row]:
                    logprobs = list(zip(row_ids, row_values, strict=True))
                    choices[row] = SampledToken(tokens[row], logprobs[: top + 1])
        return choices


class Sampler:
    """One engine's. It is checked and warm once made. It remembers an answer until it is told to forget."""

    def __init__(self, ops: Ops, vocabulary: int) -> None:
        check_choose(ops.choose, ops.device, vocabulary)
        self._choose = ops.choose
        self._penalties = Penalties(ops.device)
        self._settings: dict[int, bytes] = {}  # each answer's `ROW`, as far as it never changes

    def sample(self, logits: Tensor, answers: Sequence[Answer], drafts: Sequence[Draft] = ()) -> Samples:
        """Choose a token from each row of float32 logits, which may be overwritten.

        An answer has one row, and one more for each token of its draft. Each is sampled as it would be in a
        step of its own, if the answer had gained the drafted tokens before it.
        """
        drafts = drafts or [()] * len(answers)
        rows = self._rows(answers, drafts, logits.shape[1])
        if len(rows) != logits.shape[0]:  # a kernel would not notice
            raise ValueError("each answer needs a row of logits, and one for each token of its draft")
        batch = Batch(rows, _masks(answers, drafts, rows), self._penalties.table)
        if not (top_counts := _top_counts(answers, drafts)):
            tokens = self._choose(logits, batch)
            return Samples(tokens, download(tokens), top_counts)
        asking = np.array(list(top_counts))
        places = upload(asking, logits.device)
        logprobs = _logprobs(logits[places], rows["mask"][asking], batch.masks)  # before any bias or penalty
        tokens = self._choose(logits, batch)
        parts = tokens, *_with_top(logprobs, tokens[places], max(top_counts.values()))
        numbers = torch.cat([part.flatten().double() for part in parts])  # which holds any token exactly
        return Samples(tokens, download(numbers), top_counts)

    def forget(self, number: int) -> None:
        self._settings.pop(number, None)
        self._penalties.forget(number)

    def _rows(self, answers: Sequence[Answer], drafts: Sequence[Draft], width: int) -> NDArray[Any]:
        settings = [self._settings.get(answer.number) or self._begin(answer, width) for answer in answers]
        rows = np.frombuffer(bytearray().join(settings), ROW)
        rows["position"] = [len(answer.tokens) for answer in answers]
        rows["slot"], rows["entries"], rows["prompted"] = self._penalties.update(answers, drafts, width)
        if any(drafts):
            rows = rows.repeat([1 + len(draft) for draft in drafts])
            rows["guess"] = [token for draft in drafts for token in (NO_TOKEN, *draft)]
            rows["guesses"] = [at for draft in drafts for at in range(1 + len(draft))]
            rows["position"] += rows["guesses"]
        return rows

    def _begin(self, answer: Answer, width: int) -> bytes:
        body, row = answer.prompt.body, np.zeros((), ROW)
        is_greedy = body.temperature < 1e-5 or body.top_k == 1 or body.top_p == 0
        row["temperature"] = 0 if is_greedy else body.temperature
        row["top_k"] = min(body.top_k or width, width)
        row["top_p"] = body.top_p
        row["min_p"] = body.min_p or 0
        row["repetition"] = body.repetition_penalty or 1
        row["presence"] = body.presence_penalty or 0
        row["frequency"] = body.frequency_penalty or 0
        row["seed"] = answer.prompt.seed
        row["mask"] = NO_MASK
        settings = self._settings[answer.number] = row.tobytes()
        return settings


def _masks(answers: Sequence[Answer], drafts: Sequence[Draft], rows: NDArray[Any]) -> NDArray[np.uint8]:
    """What the grammars allow, with each mask's number put in its row. A GPU runs the model meanwhile."""
    allowed: dict[int, bytes] = {}
    row = 0
    for answer, draft in zip(answers, drafts, strict=True):
        if answer.matcher and (found := answer.matcher.allowed_along(draft)):
            nothing = [bytes(len(found[0]))] * (1 + len(draft) - len(found))
            allowed.update(enumerate(found + nothing, row))
        row += 1 + len(draft)
    if not allowed:
        if answers[0].matcher and all(answer.matcher for answer in answers):
            answers[0].matcher.pause()  # they all sit out
        return _NO_MASKS
    rows["mask"][list(allowed)] = range(len(allowed))
    return np.frombuffer(bytearray().join(allowed.values()), np.uint8).reshape(len(allowed), -1)


def _top_counts(answers: Sequence[Answer], drafts: Sequence[Draft]) -> dict[int, int]:
    wanted = [answer.prompt.body.logprobs for answer in answers]
    if wanted.count(None) == len(wanted):
        return {}
    by_row = [count for count, draft in zip(wanted, drafts, strict=True) for _ in range(1 + len(draft))]
    return {row: count for row, count in enumerate(by_row) if count is not None}


def _logprobs(logits: Tensor, numbers: Numbers, masks: NDArray[np.uint8]) -> Tensor:
    """Among the tokens that are allowed."""
    apply_masks(logits, numbers, masks)
    return logits.log_softmax(-1)


def _with_top(logprobs: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """The ids of each row's token and of the likeliest ones, and their log probabilities."""
    chosen = tokens[:, None].clamp(min=0)  # a row that is no distribution has none
    ids = torch.cat([chosen, logprobs.topk(min(top, logprobs.shape[1])).indices], dim=1)
    return ids, logprobs.gather(1, ids).clamp_(min=LOWEST_LOGPROB)
