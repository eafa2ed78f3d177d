"""When to try again after a transient error."""

import random


class RetryBudget:
    """Backoff with jitter, under a budget that keeps retries from multiplying the load on a sick backend.

    A retry spends one token. A success earns a fraction of one, and time earns a trickle. When the tokens
    run out, retries wait for the trickle instead of failing, so a short outage loses nothing.
    """

    def __init__(
        self,
        *,
        attempts: int = 10,
        first_delay: float = 0.1,
        max_delay: float = 30.0,
        burst: float = 20.0,
        per_success: float = 0.2,
        per_second: float = 2.0,
        rng: random.Random | None = None,
    ) -> None:
        self._attempts, self._first_delay, self._max_delay = attempts, first_delay, max_delay
        self._burst, self._per_success, self._per_second = burst, per_success, per_second
        self._rng = rng or random.Random()
        self._tokens = burst
        self._counted_at = 0.0

    def succeeded(self) -> None:
        self._tokens = min(self._burst, self._tokens + self._per_success)

    def delay(self, failures: int, now: float, retry_after: float | None = None) -> float | None:
        """Seconds to wait after a call has failed `failures` times, or None to give up."""
        if failures >= self._attempts:
            return None
        earned = (now - self._counted_at) * self._per_second
        self._tokens, self._counted_at = min(self._burst, self._tokens + earned) - 1, now
        backoff = min(self._max_delay, self._first_delay * 2.0 ** (failures - 1))
        return max(
            self._rng.uniform(backoff / 2, backoff), retry_after or 0, -self._tokens / self._per_second
        )
