"""Jobs that are stopped, starved or let down, and go on."""

import hashlib
import json
import resource
import signal
from pathlib import Path

import pytest

from busload import JobError, embed_file
from busload.producers.jobs.journal import JobCheckpoint
from tests.producers.jobs.files import (
    beside,
    computed,
    json_lines,
    rows_done,
    vectors_for,
    vectors_in,
    write_texts,
)
from tests.support import fake_backend
from tests.support.waiting import wait_until

GATES = []  # those that a test's rows wait at


@pytest.fixture(scope="module")
def worker(shared_stack):
    return shared_stack.cheap(env={"CHEAP_RECORD": "1"})


@pytest.fixture
def served(shared_stack, worker):
    """A test that fails would leave its job running and the worker at its gate, for the next to wait on."""
    before = len(shared_stack.processes)
    yield shared_stack
    for process in shared_stack.processes[before:]:
        process.kill()
    while GATES:
        shared_stack.open_gate(GATES.pop())


def gated(name, rows=2000):
    texts = [f"{name} {n}" for n in range(rows)]
    texts[3], texts[rows // 2] = "", f"!gate {name}"
    GATES.append(name)
    return texts


def stuck_job(stack, source, output, **options):
    """A job that has committed some rows, and waits at its gate."""
    job = stack.start("embed", source, output=output, **{"max_in_flight": 256, **options})
    job.wait_for(lambda: rows_done(output) > 500)
    return job


def open_bulk_items(stack):
    return stack.survey().queues["busload.embed.cheap"].lanes[3].items


@pytest.mark.parametrize(
    ("suffix", "signum", "status"),
    [("jsonl", signal.SIGINT, 130), ("npy", signal.SIGKILL, -9), ("parquet", signal.SIGTERM, 130)],
)
def test_a_stopped_job_goes_on_and_ends_with_every_row_once(served, tmp_path, suffix, signum, status):
    texts, output = gated(suffix), tmp_path / f"out.{suffix}"
    source = write_texts(tmp_path / "in.jsonl", texts)
    job = stuck_job(served, source, output)
    assert 0 < open_bulk_items(served) <= 256
    job.signal(signum)
    assert job.wait() == status
    assert "Traceback" not in job.log and not output.exists()
    if signum != signal.SIGKILL:
        assert open_bulk_items(served) == 0

    for path in beside(output, "partial").iterdir():
        if path.name != "checkpoint.json":
            with path.open("ab") as file:
                file.write(b'{"id": "half a row that was never committed')
    served.open_gate(suffix)
    done = rows_done(output)
    summary = embed_file(source, output, url=served.url)
    assert (summary.rows, summary.failed, summary.resumed) == (2000, 1, done)
    assert vectors_in(output) == vectors_for(texts, failed={4})
    assert [row["line"] for row in json_lines(summary.errors)] == [4]
    assert computed(served).count(texts[0]) == 1


def test_a_job_is_not_shared_and_does_not_resume_on_other_terms(served, tmp_path):
    texts, output = gated("terms"), tmp_path / "out.npy"
    source = write_texts(tmp_path / "in.jsonl", texts)
    job = stuck_job(served, source, output)
    with pytest.raises(JobError, match="another job is writing"):
        embed_file(source, output, url=served.url)
    job.stop()
    served.open_gate("terms")
    served.cheap(name="newer", env={"CHEAP_FINGERPRINT": "cheap-2"})
    edited = write_texts(tmp_path / "edited.jsonl", [*texts[:-1], "terms 1998"])
    for given, options, refusal in [
        (edited, {}, "the input has changed"),
        (source, {"id_column": "text"}, "the way the input is read has changed"),
        (source, {"dimensions": 4}, "options has changed"),
        (source, {"model": "newer"}, "fingerprint has changed"),
    ]:
        with pytest.raises(JobError, match=refusal):
            embed_file(given, output, url=served.url, **options)
    assert rows_done(output) > 500

    checkpoint = beside(output, "partial") / "checkpoint.json"
    checkpoint.write_text(json.dumps(json.loads(checkpoint.read_text()) | {"v": 3}))
    with pytest.raises(JobError, match="newer busload"):
        embed_file(source, output, url=served.url)
    summary = embed_file(source, output, model="newer", restart=True, url=served.url)
    assert (summary.resumed, summary.fingerprint) == (0, "cheap-2")


def test_a_checkpoint_of_version_1_resumes_and_its_refusals_name_what_changed(served, tmp_path):
    texts, output = gated("released"), tmp_path / "out.npy"
    source = write_texts(tmp_path / "in.jsonl", texts)
    stuck_job(served, source, output).stop()
    served.open_gate("released")
    identity = {
        "the input": hashlib.sha256(source.read_bytes()).hexdigest(),
        "the way the input is read": {
            "format": "jsonl",
            "encoding": "utf-8",
            "column": "text",
            "id_column": None,
        },
        "the command or its options": {"kind": "embed", "truncate": True},
        "whether rows are sent as chats": None,
    }
    checkpoint = beside(output, "partial") / "checkpoint.json"
    stored = json.loads(checkpoint.read_text()) | {"v": 1}
    del stored["has_old_rules"]
    for fact, other in zip(identity, ["0" * 64, {"format": "csv"}, {"kind": "embed"}, True], strict=True):
        checkpoint.write_text(json.dumps(stored | {"identity": identity | {fact: other}}))
        with pytest.raises(JobError, match=f"^{fact} has changed"):
            embed_file(source, output, url=served.url)

    checkpoint.write_text(json.dumps(stored | {"identity": identity}))
    assert embed_file(source, output, url=served.url).resumed == stored["counts"]["rows"]
    assert vectors_in(output) == vectors_for(texts, failed={4})


def test_a_batchs_checkpoint_of_version_1_keeps_its_default_model(tmp_path):
    stored = {"v": 1, "identity": {"default model": "cheap"}, "fingerprints": {"cheap": "cheap-1"}}
    (tmp_path / "checkpoint.json").write_text(json.dumps(stored))
    checkpoint = JobCheckpoint.read(tmp_path)
    assert (checkpoint.identity.default_model, checkpoint.fingerprints) == ("cheap", {"cheap": "cheap-1"})


@pytest.mark.parametrize(
    "content", ["", "[]", '{"v": "1"}', '{"v": 1, "identity": []}', '{"v": 2, "sizes": 1}']
)
def test_a_damaged_checkpoint_is_refused(tmp_path, content):
    (tmp_path / "checkpoint.json").write_text(content)
    with pytest.raises(JobError, match="is damaged; pass --restart"):
        JobCheckpoint.read(tmp_path)


def test_an_input_that_changes_under_a_job_is_never_published(served, tmp_path):
    source, output = write_texts(tmp_path / "in.jsonl", gated("edit")), tmp_path / "out.npy"
    job = stuck_job(served, source, output)
    with source.open("r+") as file:
        file.write('{"text": "EDIT')
    served.open_gate("edit")
    assert job.wait() == 1
    assert "changed while the job read it" in job.log and not output.exists()


def test_a_piped_job_goes_on_after_the_disk_was_full(served, tmp_path):
    texts, output = ["!sleep 1.2", *(f"full {n}" for n in range(4000))], tmp_path / "out.jsonl"
    command = "embed", "-", "-o", output, "--max-in-flight", 8
    piped = "\n".join(texts)

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    full = served.run(*command, input=piped, preexec_fn=limit_files)
    assert full.returncode == 1
    assert full.stderr.count("\n") == 1 and "make room, and the same command goes on" in full.stderr
    again = served.run(*command[:4], input=piped)
    assert again.returncode == 0 and "from an earlier run" in again.stdout
    assert vectors_in(output) == vectors_for(texts)


def test_a_job_that_died_while_publishing_is_finished_by_the_next_run(served, tmp_path, monkeypatch):
    source, output = write_texts(tmp_path / "in.jsonl", ["a", "", "c"]), tmp_path / "out.npy"
    replace = Path.replace

    def fail_at_the_output(path, target):
        if target == output:
            raise OSError(5, "Input/output error")
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(JobError, match="Input/output error"):
        patch.setattr(Path, "replace", fail_at_the_output)
        embed_file(source, output, url=served.url)
    summary = embed_file(source, output, url=served.url)
    assert (summary.resumed, len(json_lines(summary.errors))) == (3, 1)
    assert vectors_in(output) == vectors_for(["a", "", "c"], failed={2})


def test_a_job_outlasts_a_full_lane_and_a_redis_that_comes_back_empty(stack, tmp_path):
    stack.cheap(max_queued_items=64, lease=1)
    texts, output = gated("redis", 1200), tmp_path / "out.npy"
    job = stuck_job(stack, write_texts(tmp_path / "in.jsonl", texts), output, max_in_flight=96)
    stack.redis.kill()
    for path in (stack.folder / "redis").rglob("appendonly*.*"):
        path.unlink()
    stack.redis.start()
    stack.open_gate("redis")
    assert job.wait() == 3, job.log
    assert vectors_in(output) == vectors_for(texts, failed={4})


@pytest.mark.slow
def test_a_model_that_is_replaced_in_mid_job_stops_it(stack, tmp_path):
    worker = stack.cheap(lease=1, version_wait=1)
    output = tmp_path / "out.npy"
    job = stuck_job(stack, write_texts(tmp_path / "in.jsonl", gated("swap")), output)
    worker.kill()
    wait_until(lambda: not stack.survey().workers)
    stack.open_gate("swap")
    stack.cheap(lease=1, env={"CHEAP_FINGERPRINT": "cheap-2"})
    job.wait_for(lambda: "busload models promote cheap" in job.log)
    stack.run("models", "promote", "cheap", "cheap-2", check=True)
    assert job.wait() == 1
    assert "the model changed under the job" in job.log and not output.exists()


def test_a_remote_server_that_refuses_its_key_stops_the_job_and_spoils_no_row(stack, tmp_path):
    source, output = write_texts(tmp_path / "in.jsonl", ["a", "b"]), tmp_path / "out.npy"
    with fake_backend.FakeBackend() as backend:
        stack.worker(embed="theirs", backend_url=backend.url)
        usual, backend.otherwise = backend.otherwise, fake_backend.status(401)
        with pytest.raises(JobError, match="the model's server failed"):
            embed_file(source, output, url=stack.url)
        assert not output.exists()
        backend.otherwise = usual
        assert embed_file(source, output, url=stack.url).failed == 0


@pytest.mark.slow
def test_a_row_that_kills_workers_fails_alone(stack, tmp_path):
    workers = [stack.cheap(lease=1), stack.cheap(lease=1, wait=False)]
    texts, output = ["a", "b", "!die", "d"], tmp_path / "out.jsonl"
    job = stack.start("embed", write_texts(tmp_path / "in.jsonl", texts), output=output)

    def ended():
        workers[:] = [worker if worker.alive else stack.cheap(lease=1, wait=False) for worker in workers]
        return not job.alive

    wait_until(ended, 200)
    assert vectors_in(output) == vectors_for(texts, failed={3})
    assert [row["error"]["code"] for row in json_lines(beside(output, "errors.jsonl"))] == ["poison"]
