"""What a release left on disk, opened today: jobs, their outputs, and the Batch API's files."""

import json
from functools import cache
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import busload
from tests.compatibility.releases import RELEASES, ReleasedStack, Tree
from tests.compatibility.traffic import lost
from tests.producers.jobs.files import beside, computed, parquet_of, write_texts, write_tree
from tests.support.cheap import vector_of
from tests.support.gateway import start_gateway
from tests.support.processes import Stack
from tests.support.waiting import wait_until

SAMPLING = {"temperature": 0, "seed": 7, "system": "Be brief."}
# By output: the function, the input, and the options.
FIRST_JOBS = {
    "vectors.jsonl": ("embed_file", "in.jsonl", {"dimensions": 8}),
    "vectors.npy": ("embed_file", "in.txt", {}),
    "vectors.parquet": ("embed_file", "in.csv", {"id_column": "id"}),
    "answers.jsonl": ("generate_file", "in.jsonl", SAMPLING),
    "answers.parquet": ("generate_file", "in.csv", SAMPLING),
}
LATER_JOBS = {
    "chunks.jsonl": ("embed_file", "documents", {"chunk_tokens": 16, "keep": "text"}),
    "kept.parquet": ("embed_file", "in.parquet", {"keep": "id"}),
    "answers.csv": ("generate_file", "in.csv", SAMPLING | {"template": "{text}", "keep": "id"}),
}
JOBS = FIRST_JOBS | LATER_JOBS
# These show the releases' rules: a long text was cut by default, and chunks ignored headings.
LONG = "word " * 600
SECTIONS = "# Fares\n\nA ticket costs two euros on every line.\n\n# Dogs\n\nThey travel free on a lead."
FINISHED = ["a bus", "", "a tram"]


def each(first, later):
    """Run a test on every release's `first` jobs, and on the `later` ones of those that had them."""
    cases = [(commit, name) for commit in RELEASES for name in first]
    cases += [(commit, name) for commit in RELEASES[1:] for name in later]
    return pytest.mark.parametrize(("commit", "name"), cases)


def texts_of(commit, name):
    """Rows that no other job has: one that fails, and further down one that waits at a gate."""
    count = 1040 if name == "batch" else 24  # with 1,024 lines in flight, some end before the gate's is sent
    texts = [f"{commit} {name} {n}" for n in range(count)]
    texts[1], texts[-4] = "", f"!gate {name}"
    return texts


def write_input(path, texts):
    path.parent.mkdir()
    if path.suffix == ".jsonl":
        write_texts(path, texts)
    elif path.suffix == ".txt":
        path.write_text("\n".join(texts))
    elif path.suffix == ".csv":
        path.write_text(
            "Title\nid;text\n" + "".join(f"0{n};{text}\n" for n, text in enumerate(texts)), "utf-16"
        )
    elif path.suffix == ".parquet":
        path.write_bytes(parquet_of(text=texts, id=pa.array(range(len(texts)), pa.int8())))
    else:
        write_tree(path, {f"{n:02}.md": text for n, text in enumerate([*texts, SECTIONS])})
    return path


def run_jobs(folder, jobs):
    """Run each job to its end in `finished/`. Beside its input, leave what a kill at its gate would."""
    import json
    import shutil
    import sys
    import time
    from concurrent.futures import ThreadPoolExecutor
    from pathlib import Path

    def rows_in(checkpoint):
        return json.loads(checkpoint.read_text())["counts"].get("rows", 0) if checkpoint.exists() else 0

    assert busload.embed_file  # imports the jobs
    for name, module in list(sys.modules.items()):
        if name.startswith("busload.producers.jobs") and hasattr(module, "_COMMIT_SECONDS"):
            module._COMMIT_SECONDS = 0
    for name, (function, source, options, rows_before_gate) in jobs.items():
        home = Path(folder, name)
        (finished := home / "finished").mkdir()
        with ThreadPoolExecutor(1) as thread:
            run, checkpoint = getattr(busload, function), finished / f"{name}.partial/checkpoint.json"
            job = thread.submit(run, home / source, finished / name, max_in_flight=1, **options)
            try:
                while not job.done() and rows_in(checkpoint) < rows_before_gate:
                    time.sleep(0.01)
                shutil.copytree(checkpoint.parent, home / f"{name}.partial")
            finally:
                Path(folder, f"gate-{name}").touch()
                job.result()


def content_of(output):
    """An output's rows, ids and errors."""
    paths = output, beside(output, "ids.jsonl"), beside(output, "errors.jsonl")
    return [read(path) for path in paths if path.exists()]


def read(path):
    if path.suffix == ".parquet":
        return pq.read_table(path)  # which is compared without its metadata
    return json_lines(path.read_bytes()) if path.suffix == ".jsonl" else path.read_bytes()


def json_lines(content):
    return [json.loads(line) for line in content.splitlines()]


def create_batch(gateway, texts):
    lines = [
        {"custom_id": f"row-{n}", "method": "POST", "url": "/v1/embeddings", "body": {"input": text}}
        for n, text in enumerate(texts)
    ]
    content = "\n".join(map(json.dumps, lines)).encode()
    file = gateway.openai.files.create(file=("in.jsonl", content), purpose="batch")
    options = {"endpoint": "/v1/embeddings", "completion_window": "24h", "metadata": {"night": "one"}}
    return gateway.openai.batches.create(input_file_id=file.id, **options).id


def completed(gateway, batch_id):
    wait_until(lambda: gateway.openai.batches.retrieve(batch_id).status == "completed")
    return gateway.openai.batches.retrieve(batch_id)


def describe_batch(gateway, batch_id):
    """The batch, and the record and content of each of its files."""
    batch = gateway.http.get(f"/v1/batches/{batch_id}").json()
    paths = [f"/v1/files/{batch[f'{role}_file_id']}" for role in ("input", "output", "error")]
    get = gateway.http.get
    return [batch, *([get(path).json(), get(f"{path}/content").text] for path in paths)]


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    """Today's workers, which log each text and have no gate shut."""
    with Stack(tmp_path_factory.mktemp("today")) as stack:
        for name in *JOBS, "batch":
            stack.open_gate(name)
        variables = {"CHEAP_RECORD": "1", "CHEAP_TOKENIZER": "1"}
        for worker in [stack.cheap(kind, wait=False, env=variables) for kind in ("embed", "generate")]:
            stack.ready(worker)
        yield stack


@pytest.fixture(scope="module")
def stored_by(today, tmp_path_factory):
    return cache(lambda commit: run_release(commit, today, tmp_path_factory))


@pytest.fixture
def stored(commit, stored_by):
    return stored_by(commit)


def run_release(commit, today, tmp_path_factory):
    """The release's work, some of it cut short, and today's gateway on its data folder."""
    release = Tree.of_commit(commit, tmp_path_factory.mktemp(commit))
    with Stack(tmp_path_factory.mktemp("released")) as stack:
        old, stored = ReleasedStack(release, stack), SimpleNamespace(folder=stack.folder)
        workers = [
            old.cheap(kind, wait=False, env={"CHEAP_TOKENIZER": "1"}) for kind in ("embed", "generate")
        ]
        gateway = start_gateway(old)
        for worker in workers:
            old.ready(worker)

        jobs = {}
        for name, (function, source, options) in (FIRST_JOBS if commit == RELEASES[0] else JOBS).items():
            texts = texts_of(commit, name) + ([LONG] if name.startswith("vectors") else [])
            write_input(old.folder / name / source, texts)
            jobs[name] = function, source, options, 19 if source == "in.txt" else 20  # a blank line is no row
        old.call(run_jobs, old.folder, jobs)

        stored.finished = completed(gateway, create_batch(gateway, FINISHED)).id
        stored.description = describe_batch(gateway, stored.finished)
        stored.interrupted = create_batch(gateway, texts_of(commit, "batch"))
        retrieve = gateway.openai.batches.retrieve
        stored.lines = wait_until(lambda: retrieve(stored.interrupted).request_counts.completed)
    stored.gateway = start_gateway(today, data_dir=stored.folder / "data")
    return stored


def run_today(today, stored, name, output, **more):
    function, source, options = JOBS[name]
    return getattr(busload, function)(stored.folder / name / source, output, url=today.url, **options | more)


@each(FIRST_JOBS, LATER_JOBS)
def test_an_interrupted_job_goes_on_to_the_output_that_the_release_would_have_made(
    commit, today, stored, name
):
    summary = run_today(today, stored, name, stored.folder / name / name)
    assert summary.resumed >= 19
    assert content_of(summary.output) == content_of(stored.folder / name / "finished" / name)
    assert set(computed(today)).isdisjoint(texts_of(commit, name)[:20])


@each(["vectors.jsonl", "vectors.npy", "vectors.parquet"], ["kept.parquet", "answers.csv"])
def test_every_result_of_a_finished_job_is_reused(today, stored, tmp_path, name):
    earlier = stored.folder / name / "finished" / name
    cutting = {"truncate": True} if name.startswith("vectors") else {}
    summary = run_today(today, stored, name, tmp_path / name, reuse=earlier, **cutting)
    assert summary.reused == summary.rows - summary.failed >= 23
    assert content_of(summary.output) == content_of(earlier)


@pytest.mark.parametrize("commit", RELEASES)
def test_a_finished_batch_and_its_files_read_as_they_did(stored):
    batch = stored.description[0]
    assert batch["request_counts"] == {"total": 3, "completed": 2, "failed": 1}
    assert lost(stored.description, describe_batch(stored.gateway, stored.finished)) == []
    assert [each.id for each in stored.gateway.openai.batches.list()] == [stored.interrupted, stored.finished]
    assert batch["output_file_id"] in [file.id for file in stored.gateway.openai.files.list()]


@pytest.mark.parametrize("commit", RELEASES)
def test_an_interrupted_batch_goes_on_and_redoes_no_finished_line(commit, today, stored):
    texts, content = texts_of(commit, "batch"), stored.gateway.openai.files.content
    batch = completed(stored.gateway, stored.interrupted)
    assert [
        (line["custom_id"], line["response"]["body"]["data"][0]["embedding"])
        for line in json_lines(content(batch.output_file_id).content)
    ] == [(f"row-{n}", vector_of(text).tolist()) for n, text in enumerate(texts) if text]
    assert [line["custom_id"] for line in json_lines(content(batch.error_file_id).content)] == ["row-1"]
    assert set(computed(today)).isdisjoint(texts[: stored.lines])
