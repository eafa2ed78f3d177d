"""Choosing each answer's next token, with its own parameters, for a whole batch at once.

On a GPU, `sample` only queues work, and `Samples.read` is a step's one wait for the device. So nothing here
reads a tensor, indexes one with a list, or makes one but through `upload`: each of those would wait.
A CPU makes the same choice in one kernel.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from busload.batching.scheduler.drafter import Draft
from busload.workers.engines.generation.answer import LOWEST_LOGPROB, Answer, SampledToken
from busload.workers.engines.generation.logits import biased, masked
from busload.workers.engines.generation.penalties import Penalties
from busload.workers.engines.hardware.devices import upload
from busload.workers.engines.ops.cpu.sampling import GAMMA, GROUP, MIXES, NO_TOKEN, choose
from busload.workers.engines.ops.interface import Ops


@dataclass(frozen=True, slots=True)
class Samples:
    """A batch's next tokens, still on the device."""

    # Each row's token; then, for each row in `_rivals`, its ids and their log probabilities.
    _numbers: Tensor | NDArray[np.int64]
    _rows: int
    _rivals: dict[int, int]  # for the rows that ask for log probabilities, how many rivals

    @property
    def tokens(self) -> Tensor:
        """On the device: one for each row, or a negative number where the row is not a distribution."""
        return torch.as_tensor(self._numbers[: self._rows]).long()

    def read(self) -> list[SampledToken | None]:
        """A token for each row, or None where the row is not a distribution."""
        numbers = self._numbers.cpu().numpy() if isinstance(self._numbers, Tensor) else self._numbers
        logprobs = {}
        if self._rivals:
            ids, values = numbers[self._rows :].reshape(2, len(self._rivals), -1)
            rows = zip(self._rivals.items(), ids.astype(np.int64).tolist(), values.tolist(), strict=True)
            for (row, rivals), row_ids, row_values in rows:
                logprobs[row] = list(zip(row_ids, row_values, strict=True))[: rivals + 1]
        tokens = enumerate(map(int, numbers[: self._rows].tolist()))
        return [None if token == NO_TOKEN else SampledToken(token, logprobs.get(at)) for at, token in tokens]


class Sampler:
    """One engine's. It is warm once made."""

    def __init__(self, ops: Ops, vocabulary: int) -> None:
        self._penalties = Penalties()

    def sample(self, logits: Tensor, answers: Sequence[Answer], drafts: Sequence[Draft] = ()) -> Samples:
        return sample(logits, answers, self._penalties, drafts)

    def forget(self, number: int) -> None:
        self._penalties.forget(number)


def sample(
    logits: Tensor, answers: Sequence[Answer], penalties: Penalties, drafts: Sequence[Draft] = ()
) -> Samples:
    """Choose a token from each row of float32 logits.

    An answer has one row, and one more for each token of its draft. Each is sampled as it would be in a step
    of its own, if the answer had gained the drafted tokens before it.
    """
    drafts = drafts or [()] * len(answers)
    rows, states = [], []
    # A draw takes a random number for each group of tokens, and for each member of a group.
    stride = (GROUP + -(-logits.shape[1] // GROUP)) * GAMMA
    for answer, draft in zip(answers, drafts, strict=True):
        for position in range(len(answer.tokens), len(answer.tokens) + 1 + len(draft)):
            rows.append(answer)
            states.append(_signed(answer.prompt.seed + position * stride))
    logits = masked(logits, answers, drafts)
    scores = penalties.apply(biased(logits, rows), answers, drafts)
    draws = np.array([_settings(answer, logits.shape[1]) for answer in rows], np.float32), np.array(states)
    numbers = choose(scores, *draws) if scores.is_cpu else _choose(scores, *draws)
    rivals = {row: n for row, answer in enumerate(rows) if (n := answer.prompt.body.logprobs) is not None}
    if rivals:
        tokens = torch.as_tensor(numbers)
        parts = (tokens, *_logprobs(logits, tokens, rivals))
        numbers = torch.cat([part.flatten().double() for part in parts])  # which holds any token exactly
    return Samples(numbers, len(rows), rivals)


def _settings(answer: Answer, vocabulary: int) -> tuple[float, int, float, float]:
    body = answer.prompt.body
    is_greedy = body.temperature < 1e-5 or body.top_k == 1 or body.top_p == 0
    top_k = min(body.top_k or vocabulary, vocabulary)
    return 0 if is_greedy else body.temperature, top_k, body.top_p, body.min_p or 0


def _choose(scores: Tensor, settings: NDArray[np.float32], states: NDArray[np.int64]) -> Tensor:
    """No token for a row with a NaN, or with a maximum that is not finite."""
    peaks, tokens = scores.max(-1)
    drawn = np.flatnonzero(settings[:, 0])
    if len(drawn) == len(scores):
        tokens = _draw(scores, settings, states)
    elif len(drawn):
        rows = upload(drawn, scores.device)
        tokens[rows] = _draw(scores[rows], settings[drawn], states[drawn])
    return tokens.where(peaks.isfinite(), NO_TOKEN)


def _draw(scores: Tensor, settings: NDArray[np.float32], states: NDArray[np.int64]) -> Tensor:
    """A random token for each row: an exponential race among groups of tokens, then within the winner.

    Rounding differs from batch to batch. It changes a race only in a near tie, whereas it would move every
    boundary of a cumulative distribution. Two rounds need hundreds of random numbers, not one for each token.
    """
    count, vocabulary = scores.shape
    probabilities = (scores / upload(settings[:, :1].copy(), scores.device)).softmax(-1)
    if len(cut := np.flatnonzero((settings[:, 1] < vocabulary) | (settings[:, 2] < 1))):
        rows = upload(cut, scores.device)
        probabilities[rows] = _truncated(probabilities[rows], settings[cut])
    if settings[:, 3].any():
        least = probabilities.amax(-1, keepdim=True) * upload(settings[:, 3:].copy(), scores.device)
        probabilities.mul_(probabilities >= least)
    groups = pad(probabilities, (0, -vocabulary % GROUP)).view(count, -1, GROUP)
    times = _exponentials(states, GROUP + groups.shape[1], scores.device)
    member_times, group_times = times.tensor_split([GROUP], dim=1)
    group = (groups.sum(-1) / group_times).argmax(-1)
    members = groups.gather(1, group[:, None, None].expand(-1, 1, GROUP))[:, 0]
    member = (members / member_times).argmax(-1)
    return member.add_(group, alpha=GROUP)


def _truncated(probabilities: Tensor, settings: NDArray[np.float32]) -> Tensor:
    """Zero what falls outside `top_k` and then `top_p`."""
    device, (_, top_k, top_p, _) = probabilities.device, settings.T[..., None]
    last_in_top_k = upload(top_k.astype(np.int64) - 1, device)
    best = probabilities.topk(int(top_k.max())).values
    mass = best.cumsum(-1)
    wanted = mass.gather(1, last_in_top_k) * upload(np.where(top_p < 1, top_p, np.inf), device)
    last = torch.minimum((mass < wanted).sum(-1, keepdim=True), last_in_top_k)
    return probabilities.mul_(probabilities >= best.gather(1, last))


def _exponentials(states: NDArray[np.int64], count: int, device: torch.device) -> Tensor:
    """Random times from SplitMix64, entered at the token's position: the same on any worker and device."""
    strides = (np.arange(1, count + 1, dtype=np.uint64) * np.uint64(GAMMA)).view(np.int64)
    bits = upload(states[:, None], device) + upload(strides, device)
    for shift, factor in MIXES:
        bits.bitwise_xor_(_shifted(bits, shift)).mul_(_signed(factor))
    bits.bitwise_xor_(_shifted(bits, 31))
    uniform = _shifted(bits, 12).double().add_(0.5).div_(2**52)
    return uniform.log_().neg_().float()


def _signed(number: int) -> int:
    """torch computes in signed integers, which wrap to the same 64 bits."""
    return (number + 2**63) % 2**64 - 2**63


def _shifted(bits: Tensor, places: int) -> Tensor:
    """Shifted right, as if they had no sign."""
    return (bits >> places).bitwise_and_(2 ** (64 - places) - 1)


def _logprobs(logits: Tensor, tokens: Tensor, rivals: dict[int, int]) -> tuple[Tensor, Tensor]:
    """The ids of each token and its rivals, and their log probabilities among the tokens that are allowed."""
    vocabulary = logits.shape[1]
    rows = upload(np.array(list(rivals)), logits.device)
    logprobs = logits[rows].log_softmax(-1)
    chosen = tokens[rows, None].clamp(min=0)  # a row that is no distribution has none
    ids = torch.cat([chosen, logprobs.topk(min(max(rivals.values()), vocabulary)).indices], dim=1)
    return ids, logprobs.gather(1, ids).clamp_(min=LOWEST_LOGPROB)
