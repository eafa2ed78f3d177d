"""What int8 is fitted to, and what it costs a model on a text that it was not fitted to."""

import logging
from typing import Any

from torch import Tensor
from torch.nn.functional import kl_div

from busload.batching.scheduler.sequences import TokenChunk
from busload.workers.engines.generation.adapters.adapter import apply_each
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.paged.runner import ModelRunner
from busload.workers.engines.generation.reference import ProbeText
from busload.workers.engines.ladder import WrongAnswers
from busload.workers.engines.models.layers import sample_inputs
from busload.workers.engines.ops.cpu.int8 import SENTENCES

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


class Int8Trial:
    """Compares int8 with the stock model, and so is made before that is taken apart.

    The loss is the rise in perplexity to expect on the stock model's own choices: e to the power of the mean
    Kullback-Leibler divergence, less 1. On a text this short, the perplexity itself would be mostly luck.
    """

    def __init__(self, checkpoint: ModelCheckpoint, model: Any) -> None:
        def probe(text: str) -> ProbeText:
            return ProbeText.of(checkpoint, checkpoint.encode(text)[: min(_TOKENS, checkpoint.context)])

        self._model_name = checkpoint.options.model
        self._text = probe(_TEXT)
        self._samples = sample_inputs(model, lambda: [len(probe(s).stock_logits(model)) for s in SENTENCES])
        for _ in apply_each([adapter for adapter in checkpoint.adapters if not adapter.name], model):
            self._expected = self._text.stock_logits(model).log_softmax(-1)

    def take_samples(self) -> dict[str, Tensor]:
        samples, self._samples = self._samples, {}
        return samples

    def require_small_loss(self, runner: ModelRunner) -> None:
        """Raise `WrongAnswers` if int8 harms the model."""
        tokens, known = self._text.tokens, self._text.encoded + 1
        blocks = range(runner.blocks_for(len(tokens)))
        # As a draft, each token gets a row of logits.
        chunk = TokenChunk(self._text.sequence(blocks), 0, len(tokens), tuple(tokens[known:]))
        found = runner.run(runner.ops.cache(runner.layers, len(blocks)), [chunk]).log_softmax(-1)
        loss = float(kl_div(found, self._expected, reduction="batchmean", log_target=True).expm1())
        if not loss <= _MOST_LOSS:
            raise WrongAnswers(f"its perplexity would rise by {loss:.1%}, and the limit is {_MOST_LOSS:.0%}")
        log.info("int8 raises the perplexity of %s by %.2f%%", self._model_name, 100 * loss)
