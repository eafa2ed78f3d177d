"""What int8 costs a model, measured on a text that the smoothing has not seen."""

import logging
from typing import Any

import torch
from torch.nn.functional import kl_div

from busload.batching.scheduler.sequences import SequenceState, TokenChunk
from busload.workers.engines.generation.attention.cache import KVCache
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.paged.runner import ModelRunner
from busload.workers.engines.ladder import WrongAnswers

log = logging.getLogger(__name__)

_MOST_LOSS = 0.01
_TOKENS = 256
_TEXT = """\
The ferry company published its winter timetable on 3 November. Crossings before seven will end, and the \
last boat now leaves at 21:40. Islanders say that they were not asked, and that nurses on the early shift \
will have to sleep on the mainland.

Q: Why does a lake freeze from the top?
A: Water is densest at about 4 °C, so colder water floats, and the ice then keeps the rest warm.

def median(values):
    ordered = sorted(values)
    middle = len(ordered) // 2
    return ordered[middle] if len(ordered) % 2 else (ordered[middle - 1] + ordered[middle]) / 2

{"order": 5127, "status": "shipped", "items": ["lamp", "two bulbs"]}

Le marché ouvre le samedi matin, sauf en août. To make the soup, soften an onion in butter, add the \
lentils and a litre of stock, and let it simmer until they fall apart.
"""


class LossCheck:
    """Compares int8 with the stock model, and so is made before that is taken apart.

    The loss is the rise in perplexity to expect on the stock model's own choices: e to the power of the mean
    Kullback-Leibler divergence, less 1. On a text this short, the perplexity itself would be mostly luck.
    """

    def __init__(self, checkpoint: ModelCheckpoint, model: Any) -> None:
        self._checkpoint = checkpoint
        self._tokens = checkpoint.encode(_TEXT)[: min(_TOKENS, checkpoint.context)]
        self._expected = model(torch.tensor([self._tokens]), use_cache=False).logits[0].log_softmax(-1)

    def require_small(self, runner: ModelRunner) -> None:
        """Raise `WrongAnswers` if int8 harms the model."""
        checkpoint, (first, *rest) = self._checkpoint, self._tokens
        cache = KVCache(runner.layers, 1, len(self._tokens), checkpoint.dtype, checkpoint.device)
        # As a draft, each token gets a row of logits.
        chunk = TokenChunk(SequenceState(0, 0, [first], blocks=[0]), 0, len(self._tokens), tuple(rest))
        found = runner.run_eagerly(cache, [chunk]).log_softmax(-1)
        loss = float(kl_div(found, self._expected, reduction="batchmean", log_target=True).expm1())
        if not loss <= _MOST_LOSS:
            raise WrongAnswers(f"its perplexity would rise by {loss:.1%}, and the limit is {_MOST_LOSS:.0%}")
        log.info("int8 raises the perplexity of %s by %.2f%%", checkpoint.options.model, 100 * loss)
