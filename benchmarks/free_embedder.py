"""`feed`'s worker: the real engine, up to the packed batch and from the vectors on, around a free model."""

import sys
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from benchmarks.feed import ANSWERS, DIMENSIONS
from busload.settings import WorkerSettings
from busload.workers.engines.encoder import embed
from busload.workers.engines.encoder.packed import PackedBatch
from busload.workers.engines.encoder.paths import EncoderOutput
from busload.workers.engines.encoder.tokens import Tokenized
from busload.workers.engines.protocol import EngineOptions
from busload.workers.runtime.lifecycle.engine_loader import EngineLoader
from busload.workers.worker import serve


def load(options: EngineOptions) -> Any:
    engine: Any = embed.load(replace(options, max_batch_size=1024, max_batch_tokens=32768))  # as on a GPU
    engine.info, engine._dimensions = replace(engine.info, dimensions=DIMENSIONS), DIMENSIONS
    engine.info.ladder.path.answer = answer
    engine.info.ladder.audit_is_due = lambda *_: False  # these vectors are not the model's
    return engine


def answer(batch: Sequence[Tokenized]) -> EncoderOutput:
    _name_threads()
    packed = PackedBatch(batch)
    return EncoderOutput(ANSWERS[np.add.reduceat(packed.ids, packed.starts) % len(ANSWERS)])


@cache
def _name_threads() -> None:
    """By the first batch, they have all started."""
    names = {str(thread.native_id): thread.name for thread in threading.enumerate()}
    Path(sys.argv[1]).write_bytes(orjson.dumps(names))


if __name__ == "__main__":
    sys.exit(serve(WorkerSettings.read(), lambda model: EngineLoader(model.source, load)))
