"""The observers that turn a worker's doings into metrics, logs and traces."""

from busload.settings import WorkerSettings
from busload.wire.models import ModelInfo
from busload.workers.engines.protocol import EngineInfo
from busload.workers.observer import Observers


class Monitoring(Observers):
    def __init__(self, settings: WorkerSettings, model: ModelInfo) -> None:
        super().__init__()

    def loaded(self, engine: EngineInfo) -> None:
        """The engine is warm, and no request has been claimed yet."""

    def recent(self) -> dict[str, int]:
        """What to add to the queue's `recent` counts in Redis, since the last call."""
        return {}
