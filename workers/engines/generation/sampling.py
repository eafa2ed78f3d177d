"""Choosing each answer's next token, with its own parameters, for a whole batch at once.

On a GPU, `sample` only queues work, and `Samples.read` is a step's one wait for the device. So nothing here
reads a tensor, indexes one with a list, or makes one but through `upload`: each of those would wait.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from busload.batching.scheduler.drafter import Draft
from busload.workers.engines.generation.answer import LOWEST_LOGPROB, Answer, SampledToken
from busload.workers.engines.generation.logits import biased, masked
from busload.workers.engines.generation.penalties import Penalties
from busload.workers.engines.hardware.devices import upload

_GROUP = 256
_FIRST_CANDIDATES = 64
_NO_TOKEN = -1

# SplitMix64's constants. torch computes in signed integers, which wrap to the same bits.
_GAMMA = 0x9E3779B97F4A7C15
_MIXES = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


@dataclass(frozen=True, slots=True)
class Samples:
    """A batch's next tokens, still on the device."""

    _numbers: Tensor  # each row's token; then, for each row in `_rivals`, its ids and their log probabilities
    _rows: int
    _rivals: dict[int, int]  # for the rows that ask for log probabilities, how many rivals

    def read(self) -> list[SampledToken | None]:
        """A token for each row, or None where the row is not a distribution."""
        numbers = self._numbers.cpu().numpy()
        logprobs = {}
        if self._rivals:
            ids, values = numbers[self._rows :].reshape(2, len(self._rivals), -1)
            rows = zip(self._rivals.items(), ids.astype(np.int64).tolist(), values.tolist(), strict=True)
            for (row, rivals), row_ids, row_values in rows:
                logprobs[row] = list(zip(row_ids, row_values, strict=True))[: rivals + 1]
        tokens = enumerate(numbers[: self._rows].astype(np.int64).tolist())
        return [None if token == _NO_TOKEN else SampledToken(token, logprobs.get(at)) for at, token in tokens]


def sample(
    logits: Tensor, answers: Sequence[Answer], penalties: Penalties, drafts: Sequence[Draft] = ()
) -> Samples:
    """Choose a token from each row of float32 logits.

    An answer has one row, and one more for each token of its draft. Each is sampled as it would be in a step
    of its own, if the answer had gained the drafted tokens before it.
    """
    drafts = drafts or [()] * len(answers)
    rows, positions = [], []
    for answer, draft in zip(answers, drafts, strict=True):
        for guessed in range(1 + len(draft)):
            rows.append(answer)
            positions.append(len(answer.tokens) + guessed)
    logits = masked(logits, answers, drafts)
    scores = penalties.apply(biased(logits, rows), answers, drafts)
    tokens = _choose(scores, rows, positions)
    numbers = _checked(tokens, scores)
    rivals = {row: n for row, answer in enumerate(rows) if (n := answer.prompt.body.logprobs) is not None}
    if rivals:
        parts = (numbers, *_logprobs(logits, tokens, rivals))
        numbers = torch.cat([part.flatten().double() for part in parts])  # which holds any token exactly
    return Samples(numbers, len(rows), rivals)


def _choose(scores: Tensor, answers: Sequence[Answer], positions: Sequence[int]) -> Tensor:
    drawn = [row for row, answer in enumerate(answers) if not _is_greedy(answer)]
    if len(drawn) == len(answers):
        return _draw(scores, answers, positions)
    tokens = _argmax(scores)
    if drawn:
        rows = upload(np.array(drawn), scores.device)
        tokens[rows] = _draw(scores[rows], [answers[row] for row in drawn], [positions[row] for row in drawn])
    return tokens


def _is_greedy(answer: Answer) -> bool:
    body = answer.prompt.body
    return body.temperature < 1e-5 or body.top_k == 1 or body.top_p == 0


def _argmax(scores: Tensor) -> Tensor:
    # NumPy's is vectorised, and torch's on a CPU is not.
    return torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)


def _checked(tokens: Tensor, scores: Tensor) -> Tensor:
    """The tokens, with `_NO_TOKEN` for each row that is no distribution."""
    if scores.is_cpu:  # torch's operators are slow to start once the weights have swept the caches
        return torch.from_numpy(np.where(np.isfinite(scores.numpy().max(-1)), tokens.numpy(), _NO_TOKEN))
    return tokens.where(scores.amax(-1).isfinite(), _NO_TOKEN)


def _draw(scores: Tensor, answers: Sequence[Answer], positions: Sequence[int]) -> Tensor:
    """A random token for each row: an exponential race among groups of tokens, then within the winner.

    Rounding differs from batch to batch. It changes a race only in a near tie, whereas it would move every
    boundary of a cumulative distribution. Two rounds need hundreds of random numbers, not one for each token.
    """
    temperatures = np.array([answer.prompt.body.temperature for answer in answers], np.float32)
    probabilities = (scores / upload(temperatures[:, None], scores.device)).softmax(-1)
    _truncate(probabilities, answers)
    if (min_p := np.array([answer.prompt.body.min_p or 0 for answer in answers], np.float32)).any():
        least = probabilities.amax(-1, keepdim=True) * upload(min_p[:, None], scores.device)
        probabilities.mul_(probabilities >= least)
    groups = pad(probabilities, (0, -scores.shape[1] % _GROUP)).view(len(answers), -1, _GROUP)
    times = _exponentials(answers, positions, _GROUP + groups.shape[1], scores.device)
    member_times, group_times = times.tensor_split([_GROUP], dim=1)
    group = (groups.sum(-1) / group_times).argmax(-1)
    members = groups.gather(1, group[:, None, None].expand(-1, 1, _GROUP))[:, 0]
    member = (members / member_times).argmax(-1)
    return member.add_(group, alpha=_GROUP)


def _exponentials(
    answers: Sequence[Answer], positions: Sequence[int], count: int, device: torch.device
) -> Tensor:
    """Random times from SplitMix64, entered at the token's position: the same on any worker and device."""
    seeds = np.array([answer.prompt.seed for answer in answers], np.uint64)
    offsets = np.array(positions, np.uint64) * np.uint64(count)
    states = (seeds + offsets * np.uint64(_GAMMA)).view(np.int64)
    strides = (np.arange(1, count + 1, dtype=np.uint64) * np.uint64(_GAMMA)).view(np.int64)
    bits = upload(states[:, None], device) + upload(strides, device)
    for shift, factor in _MIXES:
        bits.bitwise_xor_(_shifted(bits, shift)).mul_(factor)
    bits.bitwise_xor_(_shifted(bits, 31))
    uniform = _shifted(bits, 12).double().add_(0.5).div_(2**52)
    return uniform.log_().neg_().float()


def _shifted(bits: Tensor, places: int) -> Tensor:
    """Shifted right, as if they had no sign."""
    return (bits >> places).bitwise_and_(2 ** (64 - places) - 1)


def _truncate(probabilities: Tensor, answers: Sequence[Answer]) -> None:
    """Zero what falls outside `top_k` and then `top_p`, sorting no more of a row than it takes."""
    vocabulary = probabilities.shape[1]
    bodies = [answer.prompt.body for answer in answers]
    top_k = [min(body.top_k or vocabulary, vocabulary) for body in bodies]
    top_p = [body.top_p if body.top_p < 1 else math.inf for body in bodies]
    rows = [row for row in range(len(answers)) if top_k[row] < vocabulary or top_p[row] < 1]
    width = max([_FIRST_CANDIDATES, *(k for k in top_k if k < vocabulary)])
    device = probabilities.device
    if not probabilities.is_cpu and any(top_k[row] == vocabulary for row in rows):
        width = vocabulary  # only a wait for the device could tell whether fewer were enough
    while rows:
        index = upload(np.array(rows), device)
        k = upload(np.array([top_k[row] for row in rows])[:, None], device)
        p = upload(np.array([top_p[row] for row in rows], np.float32)[:, None], device)
        candidates = probabilities[index]
        cutoff, found = _cutoff(candidates, k, p, min(width, vocabulary))
        probabilities[index] = candidates.mul_(candidates >= cutoff)
        if all(top_k[row] <= width for row in rows):
            return
        rows = [row for row, done in zip(rows, found.tolist(), strict=True) if not done]
        width *= 32


def _cutoff(probabilities: Tensor, top_k: Tensor, top_p: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Each row's least probability to keep, and whether it is among the `width` best. If not, it is 0."""
    best = probabilities.topk(width).values
    mass = best.cumsum(-1)
    top_k_mass = mass.gather(1, top_k.clamp(max=width) - 1).where(top_k < probabilities.shape[1], 1.0)
    last_in_top_p = (mass < top_p * top_k_mass).sum(-1, keepdim=True)
    last = torch.minimum(last_in_top_p, top_k - 1)
    found = last < width
    return best.gather(1, last.clamp(max=width - 1)) * found, found[:, 0]


def _logprobs(logits: Tensor, tokens: Tensor, rivals: dict[int, int]) -> tuple[Tensor, Tensor]:
    """The ids of each token and its rivals, and their log probabilities among the tokens that are allowed."""
    vocabulary = logits.shape[1]
    rows = upload(np.array(list(rivals)), logits.device)
    logprobs = logits[rows].log_softmax(-1)
    # A row that is no distribution may draw a token past the vocabulary, which is no valid index.
    chosen = tokens[rows, None].clamp_(max=vocabulary - 1)
    ids = torch.cat([chosen, logprobs.topk(min(max(rivals.values()), vocabulary)).indices], dim=1)
    return ids, logprobs.gather(1, ids).clamp_(min=LOWEST_LOGPROB)
