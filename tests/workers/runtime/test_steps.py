"""A fast model's tokens are stored a few at a time, but a caller never waits for a first or a last one."""

from busload.kinds.generate import GenerateBody
from busload.store.claims import Claim
from busload.wire.models import ModelInfo
from busload.workers.engines.protocol import EngineOptions
from busload.workers.runtime.device import Device, Seat
from busload.workers.runtime.observer import Observer
from busload.workers.runtime.request import Request
from busload.workers.runtime.runners import step
from tests.support.cheap import CheapGenerator


def test_only_an_answers_first_and_last_tokens_wake_the_drain_loop_before_it_is_due(monkeypatch):
    monkeypatch.setattr(step, "_FLUSH_SECONDS", 3600)
    engine, body = CheapGenerator(EngineOptions("cheap")), GenerateBody(prompt=["a"], max_tokens=8)
    claim = Claim("id", 1, 1, 0.0, float("inf"), b"")
    model = ModelInfo(kind="generate", name="g", max_queued_items=1, max_queued_bytes=1, result_ttl=1)
    request = Request(claim, model, body=body, items=engine.prepare(body), values=[None], unanswered=1)
    events_at_each_wake = []

    def wake():
        assert runner.collect() == [request]
        events_at_each_wake.append(len(request.stream.unsent))
        if request.done:
            runner.close()

    runner = step.StepRunner(
        engine, wait=0, share=0, observer=Observer(), wake=wake, seat=Seat(Device(0), "g", None)
    )
    runner.add([request])
    runner.work()
    assert events_at_each_wake == [1, 8]
