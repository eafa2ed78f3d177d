"""A batch laid end to end in one row of tokens, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn

from busload.batching.packing import Run, equal_runs
from busload.workers.engines.encoder.tokens import Tokenized


@dataclass(frozen=True, slots=True)
class PackedRow:
    inputs: dict[str, Tensor]  # for the model, each shaped (1, tokens)
    owners: Tensor  # for each token, the index of its item
    bounds: Tensor  # where each item starts, then where the last one ends
    # On the host, so that nothing has to be read back from a GPU.
    lengths: list[int]
    runs: list[Run]

    @classmethod
    def of(cls, batch: Sequence[Tokenized], embeddings: nn.Module | None, device: torch.device) -> Self:
        lengths = [len(item.ids) for item in batch]
        bounds = np.cumsum([0, *lengths])
        owners = np.repeat(np.arange(len(batch)), lengths)
        ids = np.fromiter(chain.from_iterable(item.ids for item in batch), np.int64)
        pad_id = getattr(embeddings, "padding_idx", None)
        if pad_id is None:
            positions = np.arange(len(ids)) - bounds[owners]
        else:
            # RoBERTa and MPNet count from after their padding id, and skip that token even inside a text.
            counted = np.cumsum(np.append(0, ids != pad_id))
            positions = pad_id + (counted[1:] - counted[bounds[owners]]) * (ids != pad_id)
        columns = {"input_ids": ids, "position_ids": positions}
        if batch[0].type_ids:
            type_ids = chain.from_iterable(item.type_ids for item in batch)
            columns["token_type_ids"] = np.fromiter(type_ids, np.int64)
        table = torch.from_numpy(np.stack([owners, *columns.values()])).to(device, non_blocking=True)
        return cls(
            inputs=dict(zip(columns, table[1:, None], strict=True)),
            owners=table[0],
            bounds=torch.from_numpy(bounds.astype(np.int32)).to(device, non_blocking=True),
            lengths=lengths,
            runs=equal_runs(lengths),
        )


class Head(Protocol):
    """What follows the transformer's layers: pooling and the like, or a classifier."""

    @property
    def reads_first_token_only(self) -> bool: ...

    def __call__(self, states: Tensor, row: PackedRow, first: Tokenized) -> Tensor:
        """One answer an item, from a state for each token; or for each first token, if it reads no others.

        Where the prompt matters, every item has the `first` one's.
        """
