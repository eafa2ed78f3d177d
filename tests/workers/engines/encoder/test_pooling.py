"""Pooling a packed batch, against sentence-transformers on each item alone."""

import pytest
import torch
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import nn

from busload.workers.engines.encoder.heads import EMBEDDING, PoolingHead
from busload.workers.engines.encoder.packed import PackedBatch
from busload.workers.engines.encoder.prompts import NO_PROMPT
from busload.workers.engines.encoder.tokens import Tokenized, as_ids
from tests.support.interpreter import DEVICE

LENGTHS, PROMPT, WIDTH = (7, 3, 150, 33), 2, 5
MODES = [*Pooling.POOLING_MODES, Pooling.POOLING_MODES]

each_pooling = pytest.mark.parametrize(
    "pooling",
    [Pooling(WIDTH, mode, include_prompt) for mode in MODES for include_prompt in (True, False)],
    ids=lambda pooling: f"{pooling.pooling_mode}, include_prompt={pooling.include_prompt}",
)


def random_states(lengths=LENGTHS):
    return torch.randn(sum(lengths), WIDTH, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def pooled(pooling, states, lengths=LENGTHS, padded_items=0):
    """As a step would, in a graph that has room for more items."""
    head = PoolingHead([None, pooling])
    items = [Tokenized(("",), NO_PROMPT, as_ids([0] * size), as_ids(), size, PROMPT) for size in lengths]
    batch = PackedBatch(items)

    def padded(array):
        given = torch.from_numpy(array).to(states.device)
        return torch.cat([given, given.new_zeros(padded_items, *given.shape[1:])])

    wanted, spans = (None if array is None else padded(array) for array in head.locate(batch))
    return head(states if wanted is None else states[wanted], spans, None)[: len(lengths)]


def stock(pooling, states, lengths=LENGTHS):
    alone = ({"token_embeddings": own[None], "prompt_length": PROMPT} for own in states.split(lengths))
    return torch.cat([pooling(features)[EMBEDDING] for features in alone])


@each_pooling
def test_it_equals_sentence_transformers(pooling):
    torch.testing.assert_close(pooled(pooling, random_states()), stock(pooling, random_states()))


@each_pooling
@pytest.mark.parametrize(("rows", "items"), [(0, 3), (200, 0), (200, 3)])
def test_padding_changes_no_bit(pooling, rows, items):
    padded = nn.functional.pad(random_states(), (0, 0, 0, rows), value=torch.nan)
    assert torch.equal(pooled(pooling, padded, padded_items=items), pooled(pooling, random_states()))


@each_pooling
def test_an_overflow_spoils_only_its_own_item(pooling):
    states = random_states()
    states.split(LENGTHS)[1].fill_(torch.nan)
    assert pooled(pooling, states).isnan().any(1).tolist() == [False, True, False, False]


@each_pooling
def test_it_reads_no_value_back_from_the_device(pooling):
    # A meta tensor has no values, so a host sync would raise.
    found = pooled(pooling, random_states().to("meta"))
    assert found.shape == (len(LENGTHS), pooling.get_embedding_dimension())


@pytest.mark.parametrize("mode", ["cls", "mean", "weightedmean", "max"])
def test_an_item_that_is_all_prompt_pools_as_in_sentence_transformers(mode):
    pooling, lengths = Pooling(WIDTH, mode, include_prompt=False), (1, 4, PROMPT)
    states = random_states(lengths)
    torch.testing.assert_close(pooled(pooling, states, lengths), stock(pooling, states, lengths))


def test_a_sum_past_the_range_of_float16_is_exact():
    states = torch.full((150, WIDTH), 1001, dtype=torch.float16, device=DEVICE)
    assert pooled(Pooling(WIDTH), states, [150]).tolist() == [[1001] * WIDTH]
