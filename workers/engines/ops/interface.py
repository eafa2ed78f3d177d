"""What a model may ask of a device.

A model makes its layers once, from plain tensors, and the backend keeps them in whatever form suits it. The
layers are called only inside a function that was given to `Ops.record`, with all of a step's tokens packed
into one set of rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from busload.workers.engines.ops.sampling import Choose

# A model only hands these from one operator to the next: a backend that records has no numbers in them.
Rows: TypeAlias = Any  # (tokens, width)
Indices: TypeAlias = Any  # one for each row
Plan: TypeAlias = Any

Numbers = NDArray[np.int64]  # on the host

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]
NO_ADAPTER = -1


class LowRank(NamedTuple):
    """What an adapter adds to a layer's output is `rows @ down.T @ up`. Each has a row for each rank."""

    down: Tensor
    up: Tensor  # scaled


@dataclass(frozen=True)
class LinearSpec:
    weight: Tensor  # (outputs, inputs)
    bias: Tensor | None = None
    activation: Activation | None = None
    gated: bool = False  # only the first half of the outputs is activated, and it multiplies the second
    adapters: Sequence[LowRank | None] = ()  # by number
    samples: Tensor | None = None  # some typical inputs, which int8 is fitted to


@dataclass(frozen=True)
class NormSpec:
    gain: Tensor
    epsilon: float
    bias: Tensor | None = None
    centred: bool = False  # a layer norm, and not an RMS norm


@dataclass(frozen=True)
class AttentionSpec:
    """Its rows hold each token's queries, keys and values, side by side and head by head."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    layer: int = 0  # its place in the cache
    causal: bool = True
    window: int | None = None  # a token sees those that are fewer places than this away
    cap: float | None = None  # scores are squashed to within this
    # Added to the scores: (heads, 2 * reach + 1), by the key's position less the query's, within the reach.
    bias: Tensor | None = None
    sinks: Tensor | None = None  # for each head, one more score, which takes weight and has no value
    rope: Tensor | None = None  # for each position, `key_size / 2` cosines and then as many sines
    head_norms: tuple[NormSpec, NormSpec] | None = None  # RMS norms for each query and key, before the rope

    @property
    def widths(self) -> tuple[int, int, int]:
        return self.heads * self.key_size, self.kv_heads * self.key_size, self.kv_heads * self.value_size


class Segment(NamedTuple):
    """Some neighbouring rows of a step, which are all of one sequence."""

    positions: range
    context: range  # the positions that they may attend to
    blocks: Sequence[int] = ()  # the sequence's block table, if there is a cache


class KVCache(Protocol):
    """Every layer's keys and values, in blocks of `Ops.block_size` tokens."""

    blocks: int

    def copy(self, sources: list[int], targets: list[int]) -> None:
        """Whole blocks, all at once."""


class Embedding(Protocol):
    def __call__(self, ids: Indices, residual: Rows | None = None) -> Rows: ...


class Norm(Protocol):
    def __call__(self, rows: Rows, /) -> Rows: ...


class Linear(Protocol):
    def __call__(self, rows: Rows, /, adapters: Indices | None = None, residual: Rows | None = None) -> Rows:
        """`residual + activation(rows @ weight.T + bias + the row's adapter)`.

        It is fastest if rows that have the same adapter are neighbours. `residual` must not be used again.
        """


class Attention(Protocol):
    def store(self, rows: Rows, plan: Plan) -> Rows:
        """Norm and rotate the queries and keys, perhaps in place, and put keys and values in the cache."""

    def attend(self, rows: Rows, plan: Plan) -> Rows:
        """The heads' outputs, for rows that `store` returned. With a cache, bare queries will do."""


class Ops(Protocol):
    """One engine's backend. It runs one call at a time."""

    device: torch.device
    block_size: int
    is_asynchronous: bool  # a call returns while the device is still at work on it
    has_faster_linear: bool  # than torch's, so that a stock model gains by it
    choose: Choose

    @property
    def name(self) -> str: ...

    def embedding(self, table: Tensor, tied: Linear | None = None) -> Embedding:
        """`tied` is a layer of this backend, not a gated one, whose weight is `table`."""

    def norm(self, spec: NormSpec) -> Norm: ...

    def linear(self, spec: LinearSpec) -> Linear: ...

    def attention(self, spec: AttentionSpec) -> Attention: ...

    def gather(self, rows: Rows, indices: Indices) -> Rows: ...

    def block_bytes(self, layers: Sequence[AttentionSpec]) -> int: ...

    def cache(self, layers: Sequence[AttentionSpec], blocks: int) -> KVCache: ...

    def plan(self, segments: Sequence[Segment], cache: KVCache | None = None) -> Plan:
        """Lay out one step's attention, for every layer. With no cache, each segment is a whole sequence."""

    def record(self, forward: Callable[..., Rows]) -> Callable[..., Tensor]:
        """`forward` as one call, which returns a tensor of its own.

        The arguments are int64 arrays for `Indices`, tensors for `Rows`, plans, and None. A backend may run
        `forward` once and then replay its operators, so these may depend only on which arguments are None.
        """

    def capture(self, step: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """A whole step as one launch. It may call recorded functions, and any of torch's that reads no value.

        It takes int64 arrays, which it may be given as tensors, plans, and None. Its result has a row for
        each number of its shortest array. A backend may pad the arrays with zeros.
        """

    def warm_up(self, run_step: Callable[[int], object], most_tokens: int) -> None:
        """Do all compiling and capturing, so that no request waits for it.

        `run_step` runs a step of so many tokens, with as many sequences and outputs as one can have.
        """

    def close(self) -> None:
        """End its threads. Its memory goes with the last reference to its layers and caches."""

    def reopen(self) -> None:
        """Undo `close`. Its layers' tensors may have moved, so steps must be warmed up again."""
