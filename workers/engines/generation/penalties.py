"""The tokens that each answer has biases or penalties for, in a table that stays on the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import pad

from busload.batching.scheduler.drafter import Draft
from busload.workers.engines.generation.answer import Answer
from busload.workers.engines.hardware.devices import copy_in, upload
from busload.workers.engines.ops.interface import Numbers
from busload.workers.engines.ops.sampling import BIAS, ENTRY, TOKEN, USES


@dataclass(slots=True)
class _Listing:
    """Where one answer's tokens lie in the table."""

    slot: int
    columns: dict[int, int]  # by token
    prompted: int  # so many of the first are the prompt's
    has_penalties: bool
    counted: int = 0  # of the answer's tokens


_UNLISTED = _Listing(0, {}, 0, has_penalties=False)


class Penalties:
    """An answer's slot is written once. After that, a step sends the device only the tokens that are new."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._clear()

    def update(self, answers: Sequence[Answer], drafts: Sequence[Draft], width: int) -> Numbers:
        """Count the answers' new tokens. Returns their slots, their entries, and how many are prompted.

        A model may read more tokens than it writes, and those from `width` on are left out.
        """
        try:
            return self._update(answers, drafts, width)
        except Exception:
            self._clear()  # the listings may be ahead of the table; both can be made again from the answers
            raise

    def forget(self, number: int) -> None:
        if (listing := self._listings.pop(number, _UNLISTED)) is not _UNLISTED:
            self._free_slots.append(listing.slot)

    def _clear(self) -> None:
        self._listings: dict[int, _Listing] = {}
        self._free_slots = [0]
        self.table = torch.zeros(1, 1, len(ENTRY), dtype=torch.int64, device=self._device)

    def _update(self, answers: Sequence[Answer], drafts: Sequence[Draft], width: int) -> Numbers:
        places: list[int] = []
        edits: list[int] = []  # four numbers for each: a slot, a column, a word, and what to add to it
        for answer, draft in zip(answers, drafts, strict=True):
            listing = self._listings.get(answer.number) or self._begin(answer, width)
            slot, columns = listing.slot, listing.columns
            if listing.has_penalties:
                new = answer.tokens[listing.counted :]
                listing.counted += len(new)
                # A guess may be wrong, so it gets an entry, but only the rows that follow it count a use.
                for token in (*new, *draft):
                    if token not in columns and token < width:
                        edits += slot, len(columns), TOKEN, token
                        columns[token] = len(columns)
                for token in new:
                    if token < width:
                        edits += slot, columns[token], USES, 1
            places += slot, len(columns), listing.prompted
        if edits:
            self._apply(edits)
        return np.array(places).reshape(-1, 3).T

    def _apply(self, edits: list[int]) -> None:
        slots, columns, words, amounts = np.array(edits).reshape(-1, 4).T
        self._make_room(int(columns.max()) + 1)
        cells = (slots * self.table.shape[1] + columns) * len(ENTRY) + words
        self.table.view(-1).scatter_add_(0, *upload(np.array([cells, amounts]), self._device).unbind())

    def _begin(self, answer: Answer, width: int) -> _Listing:
        body = answer.prompt.body
        looks_at_prompt = body.repetition_penalty not in (None, 1)
        has_penalties = looks_at_prompt or bool(body.presence_penalty or body.frequency_penalty)
        listing = _UNLISTED
        if has_penalties or body.logit_bias:
            prompted = (
                {token for token in answer.prompt.tokens if token < width} if looks_at_prompt else set()
            )
            biases = {token: bias for token, bias in body.logit_bias.items() if token < width}
            columns = {token: at for at, token in enumerate([*prompted, *(biases.keys() - prompted)])}
            listing = _Listing(self._take_slot(), columns, len(prompted), has_penalties)
            self._write(listing, biases)
        self._listings[answer.number] = listing
        return listing

    def _write(self, listing: _Listing, biases: dict[int, float]) -> None:
        """The whole slot, so that nothing is left of the answer that had it before."""
        columns = listing.columns
        self._make_room(len(columns))
        entries = np.zeros(self.table.shape[1:], np.int64)
        entries[: len(columns), TOKEN] = list(columns)
        entries.view(np.float64)[[columns[token] for token in biases], BIAS] = list(biases.values())
        copy_in(self.table[listing.slot], entries)

    def _take_slot(self) -> int:
        if not self._free_slots:
            slots = len(self.table)
            self.table = pad(self.table, (0, 0, 0, 0, 0, slots))
            self._free_slots += range(slots, 2 * slots)
        return self._free_slots.pop()

    def _make_room(self, entries: int) -> None:
        if entries > (room := self.table.shape[1]):
            self.table = pad(self.table, (0, 0, 0, max(room, entries - room)))
