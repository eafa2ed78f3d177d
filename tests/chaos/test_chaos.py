"""A short storm, and proof that its ledger notices each kind of harm."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.chaos.ledger import CALLBACK_QUEUE, Entry, Outcome, judge, judge_stream
from tests.chaos.storm import weather
from tests.support.cheap import answer_of, vector_of
from tests.support.processes import Stack

QUEUE = "busload.embed.cheap"


@pytest.fixture(scope="module")
def storm(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("storm"), fsync="always") as stack:
        ledger = weather(stack, seed=0, requests=3000, fault_count=6)
        yield stack, ledger, ledger.audit(stack)


def test_nothing_accepted_is_lost_or_changed_in_a_storm_of_every_fault(storm):
    _, ledger, complaints = storm
    assert complaints == []
    assert ledger.figures["accepted"] == 3000
    assert len([name for name in ledger.figures if name.startswith("fault: ")]) == 6
    assert len([name for name in ledger.figures if name.startswith("state: ")]) == 4


def test_the_audit_notices_each_kind_of_harm_done_in_redis(storm):
    stack, ledger, _ = storm
    redis = stack.redis.client
    succeeded = [entry for entry in ledger.entries if entry.first and entry.first.state == "succeeded"]
    lost, flipped, rerun, kept = [entry.id for entry in succeeded if not entry.stock][:4]
    linked = next(entry.id for entry in succeeded if entry.stock)

    redis.delete(f"busload:request:{lost}")
    redis.hset(f"busload:request:{flipped}", "state", "cancelled")
    result = redis.get(f"celery-task-meta-{rerun}")
    redis.set(f"celery-task-meta-{rerun}", result.replace(b'"batch_size":', b'"batch_size":1'), keepttl=True)
    redis.persist(f"celery-task-meta-{kept}")
    redis.delete(CALLBACK_QUEUE)
    redis.hincrby(f"busload:quota:{QUEUE}", "bytes:0")
    redis.hincrby(f"busload:counters:{QUEUE}", "succeeded")
    redis.sadd("busload:held:nobody", lost)

    complaints = ledger.audit(stack)
    for beginning in (
        f"{lost} was accepted and is lost",
        f"{flipped} changed from",
        f"{rerun} changed from",
        f"celery-task-meta-{kept} has no TTL",
        f"{linked} is succeeded, and fired the callbacks []",
        f"busload:quota:{QUEUE} is still charged",
        f"{QUEUE} counts",
        "'busload:held:nobody' is not empty",
    ):
        assert any(complaint.startswith(beginning) for complaint in complaints), beginning


def test_the_ledger_notices_a_wrong_outcome():
    vector = vector_of("kettle").tobytes()
    entry = Entry("r", "embed", ["kettle", ""], first=Outcome("succeeded", (vector, "empty_input")))
    assert judge(entry) is None
    for wrong in (
        Outcome("succeeded", (vector_of("spoon").tobytes(), "empty_input")),
        Outcome("failed", ("empty_input", "empty_input")),
        Outcome("cancelled"),
        Outcome("expired"),
    ):
        assert judge(replace(entry, first=wrong))
    assert judge(replace(entry, cancel_answer=True))


def test_the_ledger_notices_a_wrong_stream():
    def stream(*words, ending="length"):
        reasons = [None] * (len(words) - 1) + [ending]
        return [
            SimpleNamespace(offset=n, index=0, text=f" {word}", finish_reason=reason, error=None)
            for n, (word, reason) in enumerate(zip(words, reasons, strict=True), 1)
        ]

    entry = Entry("r", "generate", ["kettle"], tokens=3, first=Outcome("succeeded"))
    a, b, c = answer_of("kettle", 3).split()
    assert judge_stream(entry, stream(a, b, c)) is None
    for wrong in (stream(a, a, b, c), stream(a, c), stream(a, b), stream(a, b, c, ending=None)):
        assert judge_stream(entry, wrong)
