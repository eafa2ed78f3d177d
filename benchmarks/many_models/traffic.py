"""Skewed, bursty traffic for many models."""

import random
from typing import NamedTuple

REQUESTS_A_BURST, SECONDS_APART = 20, 0.1


class Arrival(NamedTuple):
    seconds: float
    model: int


def arrivals(models: int, bursts_a_second: float, seconds: float, seed: int) -> list[Arrival]:
    """Bursts begin at random, each for a model chosen by Zipf's law. The figures above are means."""
    rng, found = random.Random(seed), []
    popularity = [1 / rank for rank in range(1, models + 1)]
    begins = 0.0
    while begins < seconds:
        (model,), at = rng.choices(range(models), popularity), begins
        for _ in range(1 + int(rng.expovariate(1 / REQUESTS_A_BURST))):
            found.append(Arrival(at, model))
            at += rng.expovariate(1 / SECONDS_APART)
        begins += rng.expovariate(bursts_a_second)
    return sorted(arrival for arrival in found if arrival.seconds < seconds)
