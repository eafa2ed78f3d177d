"""A task that gives back its input, so that a test's file says what the outputs are."""

import json
import os
import time
from pathlib import Path

import busload

FOLDER = Path(os.environ["CHEAP_FOLDER"])
VERSION = os.environ.get("MIRROR_VERSION", "1")


@busload.batched(max_batch_size=100, version=VERSION)
def mirror(inputs):
    """Like a cheap engine, it logs its calls and waits at "!gate NAME". A list that begins "!fail" raises."""
    texts = [each for each in inputs if isinstance(each, str)]
    with (FOLDER / "calls.jsonl").open("a") as calls:
        calls.write(json.dumps(texts) + "\n")
    for gate in (text.split()[1] for text in texts if text.startswith("!gate ")):
        while not (FOLDER / f"gate-{gate}").exists():
            time.sleep(0.005)
    if any(isinstance(each, list) and repr(each).startswith("['!fail'") for each in inputs):
        raise ValueError("told to fail")
    return inputs


@busload.batched(setup=dict, version=VERSION)
def mirror_with_setup(_, inputs):
    return mirror(inputs)
