"""What a worker makes of the requests that it claims, seen from the engine's side."""

import numpy as np
import pytest

import busload
from tests.support.cheap import vector_of
from tests.support.waiting import wait_until

RECORD = {"CHEAP_RECORD": "1"}
NEVER = 3_600_000


def test_the_window_closes_on_size_or_tokens_and_otherwise_waits(stack, client):
    stack.cheap(env=RECORD, max_batch_size=4, max_batch_tokens=48, max_wait_ms=NEVER)
    handles = [client.embed(text) for text in "abc"]
    wait_until(lambda: handles[-1].status() == "running")
    assert stack.calls() == []
    assert client.embed("d").result(60).timing.batch_size == 4

    small, large = client.embed("e"), client.embed(" ".join(["long"] * 150))
    assert small.result(60).timing.batch_size == large.result(60).timing.batch_size == 1


def test_the_window_closes_on_time(stack, client):
    stack.cheap(max_wait_ms=300)
    assert client.embed("alone").result(60).timing.queue_ms >= 295


def test_requests_span_batches_and_keep_their_order(stack, client):
    stack.cheap(env=RECORD, max_batch_size=16)
    inputs = [[f"{request} {item}" for item in range(20)] for request in range(10)]
    for texts, handle in [(texts, client.embed(texts)) for texts in inputs]:
        assert np.array_equal(handle.result(60).vectors, [vector_of(text) for text in texts])
    assert max(map(len, stack.calls())) == 16
    assert [text for call in stack.calls() for text in call] == [text for texts in inputs for text in texts]


def test_one_bad_request_in_eight_fails_alone_and_no_log_quotes_it(stack, client):
    worker = stack.cheap(env=RECORD, max_batch_size=8, max_wait_ms=NEVER, log_level="debug")
    texts = ["a", "b", "c", "!raise secret", "e", "f", "g", "h"]
    handles = list(client.as_completed([client.embed(text) for text in texts], 60))
    assert sorted(handle.status() for handle in handles) == ["failed"] + ["succeeded"] * 7
    assert stack.calls()[0] == texts
    assert "ValueError" in worker.log
    assert "secret" not in worker.log


def test_identical_texts_in_a_batch_are_computed_once(stack, client):
    stack.cheap(env=RECORD)
    result = client.embed(["same", "other", "same"]).result(60)
    assert np.array_equal(result.vectors, [vector_of("same"), vector_of("other"), vector_of("same")])
    assert stack.calls() == [["same", "other"]]


def test_out_of_memory_lowers_the_budget_unless_one_item_is_to_blame(stack, client):
    stack.cheap(max_batch_size=16)
    plain = [f"text {n}" for n in range(15)]
    assert client.embed([*plain, "!oom 0"]).result(60).items[-1].code == "out_of_memory"
    assert client.embed([*plain, "fine"]).result(60).timing.batch_size == 16
    assert client.embed([*plain, "!oom 8"]).result(60).vectors.shape == (16, 8)
    assert client.embed([*plain, "fine"]).result(60).timing.batch_size == 8


def test_transient_errors_are_retried(stack, client):
    stack.cheap(env=RECORD)
    assert client.embed(["!flaky 2", "b"]).result(60).vectors.shape == (2, 8)
    assert stack.calls() == [["!flaky 2", "b"]] * 3


def test_a_cancel_in_mid_batch_spares_the_batch_mates_and_spends_no_more(stack, client):
    stack.cheap(env=RECORD, max_batch_size=2, max_wait_ms=NEVER)
    mate, doomed = client.embed("mate"), client.embed(["!gate g", "never 1", "never 2"])
    wait_until(stack.calls)
    assert doomed.cancel()
    with pytest.raises(busload.RequestCancelled):
        doomed.result(0)
    later = client.embed(["later 1", "later 2"])
    # The worker has room for this one only once it has let go of the other.
    wait_until(lambda: later.status() == "running")
    stack.open_gate("g")
    assert mate.result(60).vectors.shape == (1, 8)
    assert later.result(60).vectors.shape == (2, 8)
    assert stack.calls() == [["mate", "!gate g"], ["later 1", "later 2"]]
    assert (mate.cancel(), mate.status()) == (False, "succeeded")


def test_a_cancel_stops_a_generation(stack, client):
    stack.cheap("generate", env=RECORD | {"CHEAP_CALL_MS": "2"})
    endless = client.generate("endless", max_tokens=10**9)
    stream = endless.stream(timeout=60)
    next(stream)
    endless.cancel()
    with pytest.raises(busload.RequestCancelled):
        list(stream)
    wait_until(lambda: client.generate("next").result(60).timing.batch_size == 1)
    assert stack.calls()[-1] == ["next"]


def test_a_worker_claims_little_more_than_its_next_batch(stack, client):
    stack.cheap(env=RECORD, max_batch_size=4)
    client.embed("!gate g")
    wait_until(stack.calls)
    handles = [client.embed(f"text {n}") for n in range(20)]
    wait_until(lambda: handles[3].status() == "running")
    assert [handle.status() for handle in handles[4:]] == ["queued"] * 16


def test_bad_items_fail_alone_in_a_result_that_is_encoded_many_items_at_a_time(stack, client):
    stack.cheap(env={"CHEAP_DIMENSIONS": "4096"})
    bad = {0: "!nan", 25: "!raise", 49: "long " * 1000}
    texts = [bad.get(place, f"text {place}") for place in range(50)]
    for place, item in enumerate(client.embed(texts).result(60).items):
        if place in bad:
            assert isinstance(item, busload.ItemError)
        else:
            assert np.array_equal(item.vector, vector_of(texts[place], 4096))
