"""Until a row is done, a job or a Batch takes the version that answers."""

import json

import pytest

from tests.producers.gateway.test_batches import create, ended, lines_for
from tests.producers.jobs.files import beside, json_lines, write_texts, write_tree
from tests.support.gateway import start_gateway
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

# The first row holds up the others, so none is done, though some may have been answered.
TEXTS = ["!gate first", *(f"row {number}" for number in range(40))]
# With this wait, only a job that changes its version can end before the test does.
OLD = {"env": {"CHEAP_RECORD": "1", "CHEAP_TOKENIZER": "1"}, "lease": 1, "version_wait": 3600}
NEW = {"env": {"CHEAP_FINGERPRINT": "cheap-2", "CHEAP_DIMENSIONS": "4", "CHEAP_TOKENIZER": "1"}}


@pytest.fixture
def kill_old(stack):
    """Start two versions. The result kills the current one's worker, once that has the first row in hand."""
    old = stack.cheap(**OLD)
    stack.cheap(**NEW)

    def kill():
        wait_until(lambda: any("!gate first" in call for call in stack.calls()))
        old.kill()
        stack.open_gate("first")

    return kill


@pytest.mark.parametrize("source", ["file", "folder"])
def test_a_job_whose_worker_dies_before_its_first_row_runs_on_the_standby(stack, tmp_path, kill_old, source):
    stack.run("models", "unpin", "cheap", check=True)
    output = tmp_path / "out.jsonl"
    if source == "file":
        job = stack.start("embed", write_texts(tmp_path / "in.jsonl", TEXTS), output=output)
    else:
        write_tree(tmp_path / "in", {f"{place:02}.txt": text for place, text in enumerate(TEXTS)})
        job = stack.start("embed", tmp_path / "in", output=output, chunk_tokens=16)
    kill_old()
    assert job.wait() == 0, job.log
    assert [len(row["embedding"]) for row in json_lines(output)] == [4] * len(TEXTS)
    assert json.loads(beside(output, "meta.json").read_text())["fingerprint"] == "cheap-2"


def test_a_batch_whose_worker_dies_before_its_first_line_runs_on_the_standby(stack, kill_old):
    stack.run("models", "unpin", "cheap", check=True)
    api = start_gateway(stack).openai
    batch = create(api, lines_for(TEXTS))
    kill_old()
    lines = api.files.content(ended(api, batch).output_file_id).text.splitlines()
    widths = [len(json.loads(line)["response"]["body"]["data"][0]["embedding"]) for line in lines]
    assert widths == [4] * len(TEXTS)


def test_a_job_on_a_pinned_name_waits_for_the_promotion_that_it_names(stack, tmp_path, kill_old):
    output = tmp_path / "out.jsonl"
    job = stack.start("embed", write_texts(tmp_path / "in.jsonl", TEXTS), output=output)
    kill_old()
    job.wait_for(lambda: "busload models promote cheap" in job.log)
    stack.run("models", "promote", "cheap", "cheap-2", check=True)
    assert job.wait() == 0, job.log
    assert [len(row["embedding"]) for row in json_lines(output)] == [4] * len(TEXTS)
