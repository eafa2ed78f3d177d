"""Jobs on a worker that has room for one of its models."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from busload import UnknownModel, classify_file, embed_file, generate_file, run_file
from tests.producers.jobs.files import json_lines, write_texts

pytestmark = pytest.mark.slow

MODELS = """
[models.first]
embed = "cheap?gate={gate}"
[models.vectors]
embed = "cheap"
[models.damaged]
embed = "cheap?fail=always"
[models.labels]
classify = "cheap"
[models.answers]
generate = "cheap"
[models.mirror]
task = "tests.producers.jobs.mirror:mirror_with_setup"
"""
JOBS = {
    "chunks": partial(embed_file, model="vectors", chunk_tokens=20),
    "labels": partial(classify_file, model="labels"),
    "answers": partial(generate_file, model="answers", max_tokens=4),
    "mirror": partial(run_file, "mirror"),
}
TEXTS = [f"bus number {n}" for n in range(40)]


def held_worker(stack, gate, **env):
    """It lists its models, and loads none until the gate is open."""
    (models := stack.folder / "models.toml").write_text(MODELS.format(gate=gate))
    env |= {"CHEAP_TOKENIZER": "1", "CHEAP_RECORD": "1"}
    worker = stack.cheap(models=models, max_loaded_models=1, wait=False, env=env)
    worker.wait_for(lambda: ("load", f"cheap?gate={gate}") in stack.loads())
    worker.wait_for(lambda: any(each.pid == worker.pid for each in stack.survey().workers))
    return worker


def test_jobs_finish_though_their_models_were_never_loaded_and_take_turns(stack, tmp_path):
    source = write_texts(tmp_path / "in.jsonl", TEXTS)

    def ids_from(name):
        summary = JOBS[name](source, tmp_path / f"{name}.jsonl", max_in_flight=4, url=stack.url)
        return [row["id"] for row in json_lines(summary.output)]

    held_worker(stack, "start")
    with ThreadPoolExecutor(len(JOBS)) as threads:
        ids = threads.map(ids_from, JOBS)
        stack.open_gate("start")
        assert list(ids) == [list(range(1, 41))] * len(JOBS)


def test_a_job_says_why_its_model_cannot_load(stack, tmp_path):
    stack.open_gate("start")
    source = write_texts(tmp_path / "in.jsonl", TEXTS)

    def refusal():
        with pytest.raises(UnknownModel) as raised:
            embed_file(source, tmp_path / "out.npy", model="damaged", url=stack.url)
        return raised.value.message

    # The reason comes with the worker's next heartbeat.
    held_worker(stack, "start").wait_for(lambda: "these weights are damaged" in refusal())


def test_reuse_waits_to_learn_the_version_of_a_task_that_is_not_loaded(stack, tmp_path):
    source, first, second = write_texts(tmp_path / "in.jsonl", TEXTS), tmp_path / "1.csv", tmp_path / "2.csv"
    stack.open_gate("old")
    old = held_worker(stack, "old")
    run_file("mirror", source, first, url=stack.url)
    old.stop()
    held_worker(stack, "new", MIRROR_VERSION="2")
    job = stack.start("run", "mirror", source, output=second, reuse=first)
    job.wait_for(lambda: "waiting for a worker" in job.log)
    stack.open_gate("new")
    assert job.wait() == 0 and "reusing nothing" in job.log, job.log
