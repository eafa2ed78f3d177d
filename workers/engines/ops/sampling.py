"""Choosing a token from each row of logits, in plain torch. Every backend's kernel is held to this.

Nothing here reads a tensor, indexes one with a list, or makes one but through `upload`: on a GPU each of
those would wait for the model.
"""

import functools
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding, pad

from busload.workers.engines.hardware.devices import upload

GROUP = 256  # tokens that race as one
NO_TOKEN = NO_MASK = -1
GAMMA, MIXES = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # SplitMix64's

# How one row of logits is sampled. Each field is a word of 64 bits, so kernels find it by its number.
_FIELDS = {
    "temperature": np.float64,  # 0 is greedy
    "top_k": np.int64,
    "top_p": np.float64,
    "min_p": np.float64,
    "repetition": np.float64,
    "presence": np.float64,
    "frequency": np.float64,
    "seed": np.uint64,
    "position": np.int64,  # of the token in its answer
    "mask": np.int64,  # which of the batch's, or `NO_MASK`
    "slot": np.int64,  # in the table
    "entries": np.int64,  # how many of the slot's are in use
    "prompted": np.int64,  # so many of the first are the prompt's, which count as repetitions though unused
    "guess": np.int64,  # the drafted token that the row follows
    "guesses": np.int64,  # it follows so many: its own, and those of the rows just before. Each is a use
}
ROW = np.dtype(list(_FIELDS.items()))
WORD = {name: number for number, name in enumerate(_FIELDS)}

# The words of an entry in the table. A bias is the bits of a float64.
ENTRY = TOKEN, USES, BIAS = range(3)


class Batch(NamedTuple):
    rows: NDArray[Any]  # of `ROW`
    masks: NDArray[np.uint8]  # each has a bit for each token that it allows, from the lowest up
    table: Tensor  # (slots, entries, words): the distinct tokens that each answer has biases or penalties for


class Choose(Protocol):
    def __call__(self, logits: Tensor, batch: Batch) -> Tensor:
        """A new tensor of each row's token. It may overwrite the float32 logits, and waits for nothing.

        A row that has a NaN, or a maximum that is not finite, gets `NO_TOKEN`.
        """


def choose(logits: Tensor, batch: Batch) -> Tensor:
    apply_masks(logits, batch.rows["mask"], batch.masks)
    _apply_table(logits, batch.rows, batch.table)
    peaks, tokens = logits.max(-1)
    if len(drawn := np.flatnonzero(batch.rows["temperature"])):
        places = upload(drawn, logits.device)
        tokens[places] = _draw(logits[places], batch.rows[drawn])
    return tokens.where(peaks.isfinite(), NO_TOKEN)


def apply_masks(logits: Tensor, numbers: NDArray[np.int64], masks: NDArray[np.uint8]) -> None:
    """Add minus infinity to each token that a row's mask forbids, or that lies past the mask's end."""
    if not len(masks) or not len(masked := np.flatnonzero(numbers != NO_MASK)):
        return
    device, width = logits.device, logits.shape[1]
    amounts = embedding(upload(masks[numbers[masked]], device).int(), _amounts_by_byte(device)).flatten(1)
    if amounts.shape[1] < width:
        amounts = pad(amounts, (0, width - amounts.shape[1]), value=-torch.inf)
    logits.index_add_(0, upload(masked, device), amounts[:, :width])


def _apply_table(logits: Tensor, rows: NDArray[Any], table: Tensor) -> None:
    """Add the biases, and then apply the penalties."""
    if not len(listed := rows["entries"].nonzero()[0]):
        return
    rows, device = rows[listed], logits.device
    counts = np.stack([listed, rows["slot"], rows["entries"] - 1, rows["prompted"]])
    places, slots, last, prompted = upload(counts[..., None], device)
    penalties = np.stack([rows["repetition"], rows["presence"], rows["frequency"]])
    repetition, presence, frequency = upload(penalties[..., None], device)
    # A row with fewer entries than the others repeats its last, and so writes the same score again.
    columns = torch.arange(rows["entries"].max(), device=device).minimum(last)
    entries = table.flatten(0, 1).index_select(0, columns.add(slots, alpha=table.shape[1]).flatten())
    tokens, uses, biases = entries.view(*columns.shape, -1).unbind(-1)
    for back in range(rows["guesses"].max()):
        guesses = np.where(back < rows["guesses"], np.roll(rows["guess"], back), NO_TOKEN)
        uses += tokens == upload(guesses[:, None], device)
    cells, is_used = tokens.add(places, alpha=logits.shape[1]), uses > 0
    scores = logits.take(cells) + biases.view(torch.float64).float()
    factors = repetition.float().where(is_used | (columns < prompted), 1)
    deductions = (frequency * uses).addcmul_(presence, is_used).float()  # rounded once
    logits.put_(cells, torch.where(scores > 0, scores / factors, scores * factors).sub_(deductions))


@functools.cache
def _amounts_by_byte(device: torch.device) -> Tensor:
    """What each byte of a mask adds to the logits of its eight tokens."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return upload(np.where(bits, 0, -np.inf).astype(np.float32), device)


def _draw(scores: Tensor, rows: NDArray[Any]) -> Tensor:
    """A random token for each row: an exponential race among groups of tokens, then within the winner.

    Rounding differs from batch to batch. It changes a race only in a near tie, whereas it would move every
    boundary of a cumulative distribution. Two rounds need hundreds of random numbers, not one for each token.
    """
    (count, width), device = scores.shape, scores.device
    probabilities = scores.div_(_column(rows["temperature"], device)).softmax(-1)
    if len(cut := np.flatnonzero((rows["top_k"] < width) | (rows["top_p"] < 1))):
        places = upload(cut, device)
        probabilities[places] = _truncated(probabilities[places], rows[cut])
    if rows["min_p"].any():
        least = probabilities.amax(-1, keepdim=True) * _column(rows["min_p"], device)
        probabilities.mul_(probabilities >= least)
    groups = pad(probabilities, (0, -width % GROUP)).view(count, -1, GROUP)
    times = _exponentials(rows, GROUP + groups.shape[1], device)
    member_times, group_times = times.tensor_split([GROUP], dim=1)
    group = (groups.sum(-1) / group_times).argmax(-1)
    members = groups.gather(1, group[:, None, None].expand(-1, 1, GROUP))[:, 0]
    member = (members / member_times).argmax(-1)
    return member.add_(group, alpha=GROUP)


def _truncated(probabilities: Tensor, rows: NDArray[Any]) -> Tensor:
    """Zero what falls outside `top_k` and then `top_p`. Tokens that tie with the last one stay."""
    device, top_k, top_p = probabilities.device, rows["top_k"], rows["top_p"]
    last_in_top_k = upload(top_k[:, None] - 1, device)
    best = probabilities.topk(int(top_k.max())).values
    mass = best.cumsum(-1)
    wanted = mass.gather(1, last_in_top_k) * _column(np.where(top_p < 1, top_p, np.inf), device)
    last = torch.minimum((mass < wanted).sum(-1, keepdim=True), last_in_top_k)
    return probabilities.mul_(probabilities >= best.gather(1, last))


def _column(numbers: NDArray[np.float64], device: torch.device) -> Tensor:
    return upload(numbers[:, None].astype(np.float32), device)


def _exponentials(rows: NDArray[Any], count: int, device: torch.device) -> Tensor:
    """Random times from SplitMix64, entered at the token's position: the same on any worker and device."""
    gamma = np.uint64(GAMMA)
    states = rows["seed"] + (rows["position"] * count).astype(np.uint64) * gamma
    strides = np.arange(1, count + 1, dtype=np.uint64) * gamma
    bits = upload(states.view(np.int64)[:, None], device) + upload(strides.view(np.int64), device)
    for shift, factor in MIXES:
        bits.bitwise_xor_(_shifted(bits, shift)).mul_(factor - 2**64)  # a signed product wraps alike
    bits.bitwise_xor_(_shifted(bits, 31))
    uniform = _shifted(bits, 12).double().add_(0.5).div_(2**52)
    return uniform.log_().neg_().float()


def _shifted(bits: Tensor, places: int) -> Tensor:
    """Shifted right, as if they had no sign."""
    return (bits >> places).bitwise_and_(2 ** (64 - places) - 1)
