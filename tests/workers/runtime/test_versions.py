"""Two versions under one name, with real workers: who answers, and what a change of version costs."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import groupby

import pytest

import busload
from busload.store import keys
from busload.store.catalog import edits
from busload.store.usage import read_usage
from tests.producers.gateway.test_batches import create, ended, lines_for
from tests.producers.jobs.files import rows_done, write_texts
from tests.support.cheap import answer_of
from tests.support.gateway import events, start_gateway
from tests.support.line import line_on
from tests.support.pretend import Pretend
from tests.support.stock import stock_celery
from tests.support.stored import edit_model
from tests.support.tenants import connect
from tests.support.waiting import wait_until

OLD, NEW = "cheap-1", "cheap-2"
NEWER_WEIGHTS = {"CHEAP_FINGERPRINT": NEW, "CHEAP_DIMENSIONS": "4"}


def promote(stack, fingerprint, kind="embed"):
    edit_model(stack, edits.promote, kind, fingerprint=fingerprint)


def unpin(stack):
    edit_model(stack, edits.set_pinned, pinned=False)


def answered(client, calls=1, **options):
    """The fingerprints that so many calls got, each with its vectors' size."""
    results = [handle.result(60) for handle in [client.embed("a bus", **options) for _ in range(calls)]]
    return {(result.fingerprint, len(result.vectors[0])) for result in results}


@contextmanager
def traffic(client):
    """Calls one after another, from three threads. Yields the versions that each saw, in order."""
    done, seen = threading.Event(), [[], [], []]

    def call(fingerprints):
        while not done.is_set():
            fingerprints.append(client.embed("!sleep 0.01").result(60).fingerprint)

    with ThreadPoolExecutor() as pool:
        threads = pool.map(call, seen)
        try:
            yield seen
        finally:
            done.set()
        list(threads)  # raises if any call has failed


def test_only_the_current_version_answers_unless_a_request_is_pinned(stack, client):
    stack.cheap()
    standby = stack.cheap(env=NEWER_WEIGHTS, version_wait=1)
    assert answered(client, 30) == answered(client, fingerprint=OLD) == {(OLD, 8)}
    assert answered(client, fingerprint=NEW) == {(NEW, 4)}
    with stock_celery(stack.url) as app:
        body = {"input": "a bus", "fingerprint": NEW}
        sent = app.send_task("busload.embed", kwargs=body, queue="busload.embed.cheap")
        assert sent.get(60)["fingerprint"] == NEW

    promote(stack, NEW)
    assert (answered(client, 30), answered(client, fingerprint=OLD)) == ({(NEW, 4)}, {(OLD, 8)})
    unpin(stack)
    standby.stop()
    assert answered(client, 30) == answered(client, fingerprint=OLD) == {(OLD, 8)}
    with pytest.raises(busload.Conflict, match="no standby has the pinned one"):
        answered(client, fingerprint="cheap-3")


@pytest.mark.slow
def test_a_rollout_and_a_rollback_under_traffic_need_no_command_and_fail_no_request(stack, client):
    old = stack.cheap()
    unpin(stack)
    with traffic(client) as seen:
        new = stack.cheap(env=NEWER_WEIGHTS, lease=3)
        old.stop()
        wait_until(lambda: all(NEW in each for each in seen))
        stack.cheap()
        new.kill()
        wait_until(lambda: all(each[-1] == OLD for each in seen))
    assert [[version for version, _ in groupby(each)] for each in seen] == [[OLD, NEW, OLD]] * 3


@pytest.mark.slow
def test_a_job_stays_on_its_version_through_a_promotion_and_a_resume(stack, tmp_path):
    stack.cheap()
    stack.cheap(env=NEWER_WEIGHTS)
    texts, output = [f"row {n}" for n in range(3000)], tmp_path / "out.jsonl"
    texts[1000], texts[2000] = "!gate first", "!gate second"
    source = write_texts(tmp_path / "in.jsonl", texts)
    job = stack.start("embed", source, output=output, max_in_flight=256)
    job.wait_for(lambda: rows_done(output) > 500)
    promote(stack, NEW)
    stack.open_gate("first")
    job.wait_for(lambda: rows_done(output) > 1500)
    job.stop()
    stack.open_gate("second")
    summary = busload.embed_file(source, output, url=stack.url)
    assert (summary.fingerprint, summary.rows, summary.failed) == (OLD, 3000, 0)
    assert {len(json.loads(line)["embedding"]) for line in output.read_text().splitlines()} == {8}


@pytest.mark.slow
def test_a_stream_resumes_on_its_own_version_and_names_the_one_that_answered(stack, client):
    first, gateway = stack.cheap("generate", grace_period=0), start_gateway(stack)
    stream = client.generate("!gate g", max_tokens=6).stream(timeout=60)
    begun = next(stream).text
    others = [stack.cheap("generate", env=env, wait=False) for env in ({}, NEWER_WEIGHTS)]
    second, new = map(stack.ready, others)
    promote(stack, NEW, "generate")
    first.stop()
    stack.open_gate("g")
    assert begun + "".join(chunk.text for chunk in stream) == answer_of("!gate g", 6)

    def named(path, body):
        with gateway.http.stream("POST", path, json={"stream": True, **body}) as reply:
            chunks = [event["data"] for event in events(reply) if event["data"] != "[DONE]"]
        in_chunks = {chunk["system_fingerprint"] for chunk in chunks if "choices" in chunk}
        return {reply.headers["x-busload-fingerprint"], *in_chunks}

    assert named("/v1/completions", {"prompt": "hi", "fingerprint": OLD}) == {OLD}
    assert named("/v1/responses", {"input": "hi"}) == {NEW}

    # These are accepted while the catalog names one version, and answered by the other.
    stack.run("models", "pin", "cheap", check=True)
    new.stop()
    with ThreadPoolExecutor() as pool:
        calls = pool.map(named, ["/v1/completions", "/v1/responses"], [{"prompt": "hi"}, {"input": "hi"}])
        wait_until(lambda: stack.survey().queues["busload.generate.cheap"].lanes[0].length == 2)
        stack.run("models", "unpin", "cheap", check=True)
        assert list(calls) == [{OLD}, {OLD}]
    assert "is now cheap-1, in place of cheap-2" in second.log


@pytest.mark.slow
def test_an_answer_that_nobody_has_seen_begins_again_on_the_new_version(stack, client):
    old = stack.cheap("generate", grace_period=0, version_wait=1)
    unseen, seen, pinned = (
        client.generate("!gate g", max_tokens=6, **pin) for pin in ({}, {}, {"fingerprint": OLD})
    )
    next(seen.stream(timeout=60))
    wait_until(lambda: all(stack.redis.client.llen(keys.STREAM + each.id) == 3 for each in (unseen, pinned)))
    stack.cheap("generate", env=NEWER_WEIGHTS)
    old.stop()
    stack.open_gate("g")

    result = unseen.result(60)
    assert (result.fingerprint, result.text) == (NEW, answer_of("!gate g", 6))
    assert "".join(chunk.text for chunk in unseen.stream(timeout=60)) == result.text
    for bound in (seen, pinned):
        with pytest.raises(busload.RequestFailed, match="is not current and has had no worker for 1 s"):
            bound.result(60)
    with connect(stack) as connection:
        (usage,) = read_usage(connection)
    # The beginning that was dropped does not count. The two answers that failed count three tokens each.
    assert (usage.prompt_tokens, usage.completion_tokens, result.usage.completion_tokens) == (6, 12, 6)


@pytest.mark.slow
@pytest.mark.parametrize("replacement", ["loading", "not started"])
def test_a_job_and_a_batch_that_start_between_two_versions_take_the_one_that_answers(
    stack, tmp_path, replacement
):
    api = start_gateway(stack).openai
    source = write_texts(tmp_path / "in.jsonl", ["a bus"])
    with line_on(stack, version_wait=1) as line, ThreadPoolExecutor() as pool:  # OLD, with no worker
        unpin(stack)
        if replacement == "loading":
            Pretend(line, None).renew("loading")
        job = pool.submit(busload.embed_file, source, tmp_path / "out.jsonl", url=stack.url)
        batch = create(api, lines_for(["a bus"]))
        wait_until(lambda: api.batches.retrieve(batch.id).status == "in_progress")
        if replacement == "not started":  # they must show an autoscaler that they are waiting
            wait_until(lambda: stack.survey().queues[line.queue].lanes[-1].length == 2)
        stack.cheap(env=NEWER_WEIGHTS)
        assert (job.result(60).fingerprint, job.result().failed) == (NEW, 0)
    assert ended(api, batch).request_counts.completed == 1


def test_a_job_with_no_rows_waits_for_no_worker(stack, tmp_path):
    (source := tmp_path / "in.csv").write_text("id,text\n")
    with line_on(stack, dimensions=4):
        job = busload.embed_file(source, tmp_path / "out.jsonl", url=stack.url)
    assert (job.rows, job.fingerprint) == (0, OLD)


@pytest.mark.slow
def test_a_pinned_request_ends_after_its_wait_even_with_no_worker_left(stack, client):
    stack.cheap().stop()
    standby = stack.cheap(env=NEWER_WEIGHTS, lease=1, version_wait=1)
    handle = client.embed("!hang", fingerprint=NEW)
    wait_until(lambda: handle.status() == "running")
    standby.kill()
    with pytest.raises(
        busload.RequestFailed, match="is not current and has had no worker for 1 s"
    ) as failure:
        handle.result(60)
    assert failure.value.code == "fingerprint_mismatch"
