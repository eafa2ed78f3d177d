"""Real workers and a real Redis under a seeded schedule of faults, checked against a ledger.

The seed fixes the requests and the order of the faults. How they interleave is up to the machine.
"""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos.storm import weather
from tests.support.processes import Stack


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--requests", type=int, default=100_000, help="how many must be accepted")
    parser.add_argument("--faults", type=int, default=60)
    options = parser.parse_args()
    if options.requests < 1 or options.faults < 0:
        parser.error("--requests must be 1 or more, and --faults 0 or more")

    folder, began = Path(tempfile.mkdtemp(prefix="busload-chaos-")), time.monotonic()
    print(f"seed {options.seed}: {options.requests:,} requests, {options.faults} faults", flush=True)
    print(f"logs are in {folder}, and stay there if the run fails", flush=True)
    with Stack(folder, fsync="always") as stack:
        ledger = weather(stack, options.seed, options.requests, options.faults)
        complaints = ledger.audit(stack)
    for name, figure in sorted(ledger.figures.items()):
        print(f"{figure:>9,}  {name}")
    for complaint in complaints[:30]:
        print(complaint)
    print(f"{len(complaints):,} violations in {time.monotonic() - began:.0f} s")
    if complaints:
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the stack is stopped too
    sys.exit(main())
