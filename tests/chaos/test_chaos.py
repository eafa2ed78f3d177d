"""A short storm, and proof that its ledger notices each kind of harm."""

import asyncio
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from busload.store import keys
from tests.chaos.entries import Entry, Outcome, judge, judge_stream
from tests.chaos.hosts import MODELS
from tests.chaos.ledger import Ledger
from tests.chaos.storm import run_storm
from tests.chaos.tenants import OUTSIDER, TENANTS, clients_of
from tests.chaos.traffic import Traffic
from tests.support.cheap import answer_of, vector_of
from tests.support.processes import Stack
from tests.support.stored import record_of

QUEUE = MODELS["search"].queue


@pytest.fixture(scope="module")
def storm(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("storm"), fsync="always") as stack:
        ledger = run_storm(stack, seed=0, requests=3000, fault_count=14)
        yield stack, ledger, ledger.audit(stack)


def test_nothing_accepted_is_lost_or_changed_in_a_storm_of_every_fault(storm):
    _, ledger, complaints = storm
    assert complaints == []
    assert ledger.figures["accepted"] >= 3000
    assert ledger.figures["swaps"] > 0
    assert min(ledger.figures[f"model: {name}"] for name in MODELS) > 0
    assert ledger.figures["huge requests"] >= 2
    assert ledger.figures["cancelled in a mass"] > 0
    assert ledger.figures["cancels by another tenant"] > 0
    assert min(ledger.figures[f"tenant: {name}"] for name in TENANTS) > 100
    assert len([name for name in ledger.figures if name.startswith("fault: ")]) == 14
    assert len([name for name in ledger.figures if name.startswith("state: ")]) == 4


def test_the_audit_notices_each_kind_of_harm_done_in_redis(storm):
    stack, ledger, _ = storm
    redis = stack.redis.client
    succeeded = [entry for entry in ledger.entries if entry.first and entry.first.state == "succeeded"]
    *_, unlinked = plain = [entry for entry in succeeded if not entry.stock]
    lost, flipped, rerun, kept = [entry.stored_id for entry in plain[:4]]
    linked = next(entry.stored_id for entry in succeeded if entry.stock)

    redis.delete(f"busload:request:{lost}")
    redis.set(
        keys.RECORD + flipped, json.dumps(record_of(stack, flipped) | {"state": "cancelled"}), keepttl=True
    )
    redis.set(keys.RECORD + kept, json.dumps(record_of(stack, kept) | {"deaths": 10**6}), keepttl=True)
    for key in (f"celery-task-meta-{rerun}", f"celery-task-meta-{linked}"):
        redis.set(key, redis.get(key).replace(b'"batch_size":', b'"batch_size":1'), keepttl=True)
    redis.persist(f"celery-task-meta-{kept}")
    unlinked.stock = True  # so a callback is due that was never sent
    redis.copy(keys.RECORD + rerun, "busload:request:deleted")
    redis.hset(accounts := keys.queue_key(QUEUE, "accounts"), "0:ads", '{"bytes":1}')
    redis.hincrby(keys.queue_key(QUEUE, "kept"), f"0 0 ads {QUEUE}")
    redis.zadd(timers := keys.queue_key(QUEUE, "timers"), {f"expire {kept}": 2**50})
    redis.hincrby(keys.queue_key(QUEUE, "totals"), "succeeded")
    redis.hset("busload:lease:nobody", lost, "")
    redis.set("busload:blob:1:orphan", "")
    redis.lpush(line := keys.line_key(QUEUE, 0, "ads"), "")

    # One tenant's result under another's id, and a request that an outsider can see.
    ours = {entry.id: entry for entry in plain[4:] if entry.tenant == "search" and entry.kind == "embed"}
    theirs = next(e for e in plain[4:] if e.tenant == "ads" and e.kind == "embed" and e.id in ours)
    crossed = ours[theirs.id].stored_id
    redis.copy(f"celery-task-meta-{theirs.stored_id}", f"celery-task-meta-{crossed}", replace=True)
    outsiders = record_of(stack, theirs.stored_id) | {"line": f"0 {OUTSIDER} {QUEUE}"}
    redis.set(leaked := f"busload:request:@outsider:{theirs.id}", json.dumps(outsiders))
    # A token charged to the wrong tenant, and a request counted twice.
    day = max(redis.keys("busload:usage:*:ads")).decode().removesuffix("ads")
    redis.hincrby(f"{day}ads", f"prompt_tokens:{QUEUE}", -1)
    redis.hincrby(f"{day}search", f"prompt_tokens:{QUEUE}", 1)
    redis.hincrby(keys.queue_key(QUEUE, "usage"), "succeeded:default")

    of_one_request = (
        f"{crossed} changed from",
        f"{theirs.id} is known to a tenant that never sent it",
        f"{lost} was accepted and is lost",
        f"{flipped} changed from",
        f"{rerun} changed from",
        f"celery-task-meta-{kept} has no TTL",
        f"{unlinked.stored_id} is succeeded, and fired the callbacks []",
        f"{linked} gave its callback another result",
    )
    of_the_whole = (
        "busload:request:deleted came back",
        f"{accounts} is still charged",
        f"{timers} still has",
        "the fleet counts",
        "requests are blamed for",
        f"{QUEUE} counts",
        "the usage of ads has",
        "the usage of search has",
        "the total of default has",
        "'busload:lease:nobody' is not empty",
        "'busload:blob:1:orphan' is not empty",
        f"{line!r} is not empty",
    )

    def unnoticed(harms, complaints):
        return [harm for harm in harms if not any(complaint.startswith(harm) for complaint in complaints)]

    assert unnoticed(of_one_request + of_the_whole, ledger.audit(stack)) == []
    # A long storm checks and deletes its requests on the way, and must notice as much.
    for _ in range(2):
        ledger.end_round(stack)
    assert unnoticed(of_one_request, ledger.complaints) == []
    assert ledger.entries == []
    assert set(redis.keys("busload:request:*")) == {b"busload:request:deleted", leaked.encode()}


def test_a_cancel_that_reaches_another_tenants_request_is_noticed(storm):
    stack, *_ = storm
    ledger = Ledger()
    traffic = Traffic(stack.url, ledger, 0, 0, None)

    async def meddle_with_the_outsiders_own():
        async with clients_of(stack.url, [OUTSIDER]) as traffic._strangers:
            await traffic._strangers[OUTSIDER].embed("kettle", request_id="reached")
            for request_id in ("reached", "unreached"):
                await traffic._meddle(Entry(request_id, "search", ["kettle"], "ads"))

    asyncio.run(meddle_with_the_outsiders_own())
    assert ledger.complaints == ["@ads:reached was reached by another tenant's cancel"]


def test_the_ledger_notices_a_wrong_outcome():
    def answered_by(model, signature=("search", "search")):
        return Outcome(
            "succeeded", (vector_of(f"{model}kettle").tobytes(), "empty_input"), signature=signature
        )

    entry = Entry("r", "search", ["kettle", ""], first=answered_by("search"))
    assert judge(entry) is None
    for wrong in (
        answered_by("tags"),
        answered_by("search", signature=("search", "tags")),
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

    entry = Entry("r", "writer", ["kettle"], tokens=3, first=Outcome("succeeded"))
    a, b, c = answer_of("writerkettle", 3).split()
    assert judge_stream(entry, stream(a, b, c)) is None
    for wrong in (stream(a, a, b, c), stream(a, c), stream(a, b), stream(a, b, c, ending=None)):
        assert judge_stream(entry, wrong)
