"""A worker whose model has no chat template."""

import sys

from busload.errors import InvalidRequest
from busload.settings import WorkerSettings
from busload.workers.runtime.lifecycle.engine_loader import EngineLoader
from busload.workers.worker import serve
from tests.support.cheap import CheapGenerator


class BaseModel(CheapGenerator):
    def prepare(self, body):
        if body.messages:
            raise InvalidRequest("this model has no chat template; send a prompt instead", param="messages")
        return super().prepare(body)


if __name__ == "__main__":
    sys.exit(serve(WorkerSettings.read(), lambda model: EngineLoader(model.source, BaseModel)))
