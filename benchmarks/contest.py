"""Gives every generating side the same prompts round by round, and compares what they answer."""

from collections.abc import Callable, Sequence

from benchmarks.checks import WrongAnswer
from benchmarks.prompts import Prompt, Timed, check_lengths

Generate = Callable[[Sequence[Prompt]], Timed]

# Greedy answers part ways at a near tie, which even float32 rounding decides now and then.
LEAST_AGREEMENT = 0.9


class Contest:
    def __init__(self, rounds: list[list[Prompt]]) -> None:
        self._rounds = rounds
        self._answers: dict[str, dict[Prompt, list[int]]] = {}

    def side(self, name: str, generate: Generate, count: int | None = None) -> Callable[[], float]:
        """Each call plays the next round, or its first `count` prompts, and gives output tokens a second."""
        rounds, answers = iter(self._rounds), self._answers.setdefault(name, {})

        def play() -> float:
            prompts = next(rounds)[:count]
            timed = counted(name, generate, prompts)
            answers.update(zip(prompts, timed.answers, strict=True))
            return timed.rate

        return play

    def agreement(self, name: str, reference: str, *, exact: bool) -> tuple[int, int]:
        """How many answers equal the reference's token for token, of those that both gave."""
        found, expected = self._answers[name], self._answers[reference]
        both = found.keys() & expected.keys()
        same = sum(found[prompt] == expected[prompt] for prompt in both)
        if exact and same < LEAST_AGREEMENT * len(both):
            raise WrongAnswer(f"only {same} of {len(both)} answers from {name} equal those of {reference}")
        return same, len(both)


def counted(name: str, generate: Generate, prompts: Sequence[Prompt]) -> Timed:
    timed = generate(prompts)
    check_lengths(name, prompts, [len(answer) for answer in timed.answers])
    return timed
