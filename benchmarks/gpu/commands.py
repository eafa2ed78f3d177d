"""Every part runs in processes of its own, so that one that hangs or breaks the GPU stops no other."""

import asyncio
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

ROOT = Path(__file__).parents[2]

_DYING_SECONDS = 2  # a process that is stuck in the driver may never end


class Ended(NamedTuple):
    status: int | None  # None if it ran out of time
    output: str
    errors: str

    @property
    def fate(self) -> str:
        """Of one that did not succeed."""
        return "cut short" if self.status is None else "failed"

    @property
    def last_lines(self) -> str:
        lines = (self.output + self.errors).splitlines()[-25:]
        return "\n".join(line[:300] for line in lines) or "It printed nothing."


async def run_module(*arguments: object, deadline: float, **variables: str) -> Ended:
    """`python -m ...`, until `deadline` by `time.monotonic` at the latest."""
    if time.monotonic() >= deadline:
        return Ended(None, "", "There was no time left to start it.")
    with TemporaryFile() as output, TemporaryFile() as errors:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-u", "-m", *map(str, arguments)),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            cwd=ROOT,
            env=os.environ | variables,
            start_new_session=True,
        )
        try:
            status = await _exit_status(process, deadline - time.monotonic())
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with whatever it started
            await _exit_status(process, _DYING_SECONDS)
        return Ended(status, _text(output), _text(errors))


async def _exit_status(process: asyncio.subprocess.Process, seconds: float) -> int | None:
    with suppress(TimeoutError):
        return await asyncio.wait_for(process.wait(), seconds)
    return None


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
