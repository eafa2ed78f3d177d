"""A worker whose model says what it is told to: the last line of its prompt, in one token.

    !cut        the answer runs into its limit
    !gate NAME  the answer waits for `Stack.open_gate(NAME)`, and is then NAME

PARROT_REFUSES lists what the model refuses: fields of the body, or `system` for that role. With
PARROT_LACKS_CHOICES it keeps to an `enum`, as llama.cpp does. Its bodies go to bodies.jsonl.
"""

import json
import math
import os
import sys

from busload.errors import InvalidRequest
from busload.settings import WorkerSettings
from busload.workers.engines.protocol import Delta
from busload.workers.runtime.lifecycle.engine_loader import EngineLoader
from busload.workers.worker import serve
from tests.support.cheap import FOLDER, CheapGenerator


class Parrot(CheapGenerator):
    def prepare(self, body):
        for refused in os.environ.get("PARROT_REFUSES", "").split():
            if refused == "system" and body.messages and body.messages[0].role == "system":
                raise InvalidRequest("this template has no system role", param="messages")
            if getattr(body, refused, None) not in (None, {}):
                raise InvalidRequest(f"leave {refused} out", param=refused)
        with (FOLDER / "bodies.jsonl").open("a") as bodies:
            bodies.write(body.model_dump_json(exclude_defaults=True) + "\n")
        return super().prepare(body)

    def _advance(self, sequence):
        prompt, body = self._answers[sequence][1].payload
        said = prompt.rpartition("\n")[2]
        if said.startswith("!gate "):
            said = said.removeprefix("!gate ")
            if not (FOLDER / f"gate-{said}").exists():
                return None
        if "PARROT_LACKS_CHOICES" in os.environ and (schema := (body.structured_outputs or {}).get("json")):
            said = json.dumps(said if said in schema["enum"] else schema["enum"][0]) + "\n"
        del self._answers[sequence]
        delta = Delta(sequence, said, [1], finish_reason="length" if said == "!cut" else "stop")
        if body.logprobs is not None:
            delta.logprobs = [{"token": said, "logprob": math.log(0.75), "top_logprobs": []}]
        return delta


if __name__ == "__main__":
    sys.exit(serve(WorkerSettings.read(), lambda model: EngineLoader(model.source, Parrot)))
