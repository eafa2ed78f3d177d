"""Repetition, presence and frequency penalties, from token counts that stay on the device."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from busload.batching.scheduler.drafter import Draft
from busload.workers.engines.generation.answer import Answer
from busload.workers.engines.hardware.devices import upload

_NO_PENALTIES = (1, 0, 0)
_BLANK_ROW = 0  # stands for every answer that has no penalties


@dataclass(slots=True)
class _Row:
    """Where one answer's tokens lie in the tables."""

    index: int
    columns: dict[int, int] = field(default_factory=dict)  # by token
    counted: int = 0  # of the answer's tokens

    def guesses(self, draft: Draft, first: int) -> list[int]:
        """A draft's tokens as uses by the rows of logits after `first`. Each row follows one more."""
        uses: list[int] = []
        for at, token in enumerate(draft):
            column = self.columns.get(token, len(self.columns) + draft.index(token))
            for row in range(first + at + 1, first + len(draft) + 1):
                uses += row, column, token, 1
        return uses


class Penalties:
    """Two tables with a row for each answer: its distinct tokens, and how often the answer has used each.

    A step sends the device only the tokens that are new. A blank cell names the token just past the
    vocabulary, whose score is thrown away.
    """

    def __init__(self) -> None:
        self._clear()

    def apply(self, logits: Tensor, answers: Sequence[Answer], drafts: Sequence[Draft] = ()) -> Tensor:
        """The logits after penalties, leaving `logits` as they are. Their rows are as `sample` takes them."""
        bodies = [answer.prompt.body for answer in answers]
        settings = [
            (b.repetition_penalty or 1.0, b.presence_penalty or 0.0, b.frequency_penalty or 0.0)
            for b in bodies
        ]
        if settings.count(_NO_PENALTIES) == len(settings):
            return logits
        drafts = drafts or [()] * len(answers)
        try:
            tokens, counts = self._update(logits, answers, drafts, settings)
        except Exception:
            self._clear()  # the rows may be ahead of the tables; both can be made again from the answers
            raise
        # float64, so that a fine is rounded once.
        numbers = np.fromiter(chain.from_iterable(settings), np.float64).reshape(-1, 3)
        numbers = numbers.repeat([1 + len(draft) for draft in drafts], 0)
        repetition, presence, frequency = upload(numbers, logits.device).split(1, 1)
        factors = repetition.float()
        fines = (frequency * counts).addcmul_(presence, counts > 0).float()
        scores = pad(logits, (0, 1))
        before = scores.gather(1, tokens)
        scaled = torch.where(before > 0, before / factors, before * factors)
        return scores.scatter_(1, tokens, scaled.sub_(fines))[:, :-1]

    def forget(self, number: int) -> None:
        """Free the row of an answer that has ended, if it has one."""
        if row := self._rows.pop(number, None):
            self._free_rows.append(row.index)

    def _clear(self) -> None:
        self._tokens = self._counts = torch.empty(0, 0, dtype=torch.long)
        self._rows: dict[int, _Row] = {}
        self._free_rows: list[int] = []

    def _update(
        self,
        logits: Tensor,
        answers: Sequence[Answer],
        drafts: Sequence[Draft],
        settings: Sequence[tuple[float, ...]],
    ) -> tuple[Tensor, Tensor]:
        """Count the answers' new tokens, and return a row of each table for each row of logits."""
        vocabulary = logits.shape[1]
        indices: list[int] = []
        width = 1
        uses: list[int] = []  # four numbers for each: a row, a column, a token, and what to add to its count
        guesses: list[int] = []
        for answer, draft, setting in zip(answers, drafts, settings, strict=True):
            if setting == _NO_PENALTIES:
                indices += [_BLANK_ROW] * (1 + len(draft))
                continue
            row = self._rows.get(answer.number) or self._begin(answer, vocabulary, uses)
            columns = row.columns
            for token in answer.tokens[row.counted :]:
                uses += row.index, columns.setdefault(token, len(columns)), token, 1
                row.counted += 1
            if draft:  # a model may read more tokens than it writes
                guesses += row.guesses(tuple(min(token, vocabulary) for token in draft), len(indices))
            indices += [row.index] * (1 + len(draft))
            if len(columns) + len(draft) > width:
                width = len(columns) + len(draft)
        self._grow(max(indices) + 1, width, logits)
        _count(uses, self._tokens, self._counts)
        wanted = upload(np.array(indices), logits.device)
        tokens = self._tokens[:, :width].index_select(0, wanted)
        counts = self._counts[:, :width].index_select(0, wanted)
        _count(guesses, tokens, counts)  # only in the copies, since they may be wrong
        return tokens, counts

    def _begin(self, answer: Answer, vocabulary: int, uses: list[int]) -> _Row:
        if self._free_rows:
            row = _Row(self._free_rows.pop())
            self._tokens[row.index].fill_(vocabulary)
            self._counts[row.index].zero_()
        else:
            row = _Row(len(self._rows) + 1)
        self._rows[answer.number] = row
        # Only the penalty for repetition looks at the prompt, whose tokens therefore count as no use.
        if answer.prompt.body.repetition_penalty not in (None, 1):
            for token in set(answer.prompt.tokens):
                if token < vocabulary:
                    uses += row.index, row.columns.setdefault(token, len(row.columns)), token, 0
        return row

    def _grow(self, rows: int, columns: int, logits: Tensor) -> None:
        old_rows, old_columns = self._tokens.shape
        if rows <= old_rows and columns <= old_columns:
            return
        shape = (_doubled(old_rows, rows), _doubled(old_columns, columns))
        tokens = logits.new_full(shape, logits.shape[1], dtype=torch.long)
        counts = torch.zeros_like(tokens)
        tokens[:old_rows, :old_columns] = self._tokens
        counts[:old_rows, :old_columns] = self._counts
        self._tokens, self._counts = tokens, counts


def _count(uses: list[int], tokens: Tensor, counts: Tensor) -> None:
    """Write uses to the two tables, with one upload."""
    if uses:
        rows, columns, used, amounts = np.array(uses, np.int64).reshape(-1, 4).T
        uploaded = upload(np.stack([rows * tokens.shape[1] + columns, used, amounts]), tokens.device)
        cells, new_tokens, new_counts = uploaded.unbind()
        tokens.view(-1).scatter_(0, cells, new_tokens)
        counts.view(-1).scatter_add_(0, cells, new_counts)


def _doubled(size: int, needed: int) -> int:
    return size if size >= needed else max(2 * size, needed)
