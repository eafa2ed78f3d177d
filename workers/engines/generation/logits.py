"""What a request does to logits before they are sampled: its grammar's mask, and its biases.

Neither waits for the device, changes its argument, or runs an operator for a batch that does not ask for it.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from busload.batching.scheduler.drafter import Draft
from busload.workers.engines.generation.answer import Answer
from busload.workers.engines.hardware.devices import upload


def masked(logits: Tensor, answers: Sequence[Answer], drafts: Sequence[Draft]) -> Tensor:
    """Minus infinity where a grammar forbids a token. A GPU is still running the model meanwhile."""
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
        return logits
    device = logits.device
    bits = np.frombuffer(bytearray().join(allowed.values()), np.uint8).reshape(len(allowed), -1)
    masks = embedding(upload(bits, device).int(), _masks_by_byte(device)).flatten(1)
    if (missing := logits.shape[1] - masks.shape[1]) > 0:
        masks = pad(masks, (0, missing), value=-torch.inf)
    return logits.index_add(0, upload(np.array(list(allowed)), device), masks[:, : logits.shape[1]])


def biased(logits: Tensor, answers: Sequence[Answer]) -> Tensor:
    """`answers` has the answer of each row."""
    width = logits.shape[1]
    biases = {
        row * width + token: bias
        for row, answer in enumerate(answers)
        for token, bias in answer.prompt.body.logit_bias.items()
        if token < width  # a model may read more tokens than it writes
    }
    if not biases:
        return logits
    cells = upload(np.fromiter(biases, np.int64), logits.device)
    amounts = upload(np.fromiter(biases.values(), np.float32), logits.device)
    return logits.flatten().index_add(0, cells, amounts).view(logits.shape)


@functools.cache
def _masks_by_byte(device: torch.device) -> Tensor:
    """What each byte of a bit mask adds to the logits of its eight tokens."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return upload(np.where(bits, 0, -np.inf).astype(np.float32), device)
