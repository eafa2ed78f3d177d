"""What a job says while it runs: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections import Counter, deque
from datetime import timedelta

_LINE_SECONDS = 10.0
_SAMPLE_SECONDS = 0.25
_RATE_SAMPLES = 240
_STALL_SECONDS = 30.0


class JobProgress:
    def __init__(self, *, shown: bool) -> None:
        self._is_shown = shown
        self._samples: deque[tuple[float, int, float]] = deque(maxlen=_RATE_SAMPLES)  # time, rows and share
        self._printed_at = self._moved_at = time.monotonic()
        self._bar = None
        if shown and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TaskProgressColumn

            columns = BarColumn(30), TaskProgressColumn(), "{task.description}"
            self._bar = Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True)
            self._task = self._bar.add_task("", total=1)

    def note(self, text: str) -> None:
        if self._is_shown:
            print(text, file=sys.stderr, flush=True)

    def update(self, counts: Counter[str], share: float) -> None:
        """Report the counts so far, and the `share` of the input that is done, from 0 to 1."""
        now, rows = time.monotonic(), counts["rows"]
        if self._samples and now - self._samples[-1][0] < _SAMPLE_SECONDS:
            return
        if not self._samples or rows != self._samples[-1][1]:
            self._moved_at = now
        self._samples.append((now, rows, share))
        began, rows_then, share_then = self._samples[0]
        facts = f"{rows:,} rows" + (f", {counts['failed']:,} failed" if counts["failed"] else "")
        if now - self._moved_at > _STALL_SECONDS:
            facts += f", none for {now - self._moved_at:.0f} s (`busload status` shows Redis and the workers)"
        elif share > share_then:
            rate = (rows - rows_then) / (now - began)
            left = (1 - share) * (now - began) / (share - share_then)
            facts += f", {rate:,.{0 if rate >= 10 else 1}f} rows/s, {timedelta(seconds=round(left))} left"
        if self._bar:
            self._bar.start()
            self._bar.update(self._task, completed=share, description=facts, refresh=True)
        elif now - self._printed_at >= _LINE_SECONDS:
            self._printed_at = now
            self.note(f"{share:.0%}: {facts}")

    def close(self) -> None:
        if self._bar and self._bar.live.is_started:
            self._bar.stop()
