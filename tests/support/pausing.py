"""Killing a real generator in mid-answer, however fast the machine is.

`python -m tests.support.pausing ARGUMENTS` is `busload`, but its engine pauses when a file tells it to.
"""

import os
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.processes import as_flags

PAUSE = "pause-after"  # a file in CHEAP_FOLDER: so many tokens from now, and for as long as it exists


def pausing_worker(stack, **options):
    """As `stack.worker(wait=False)`."""
    return stack.spawn([sys.executable, "-m", __name__, "worker", *as_flags({"metrics_port": 0, **options})])


@contextmanager
def paused_after(stack, tokens):
    """No answer that is asked for in the block gets much further than this."""
    (stack.folder / PAUSE).write_text(str(tokens))
    try:
        yield
    finally:
        (stack.folder / PAUSE).unlink()


def _pausing(step, file):
    tokens = 0

    def pausing_step(engine):
        nonlocal tokens
        with suppress(FileNotFoundError):
            while tokens >= int(file.read_text() or 0):
                time.sleep(0.01)
        result = step(engine)
        tokens = tokens + sum(len(delta.token_ids) for delta in result.deltas) if file.exists() else 0
        return result

    return pausing_step


if __name__ == "__main__":
    from busload.cli import main
    from busload.workers.engines.generation.audited import AuditedEngine

    AuditedEngine.step = _pausing(AuditedEngine.step, Path(os.environ["CHEAP_FOLDER"]) / PAUSE)
    main()
