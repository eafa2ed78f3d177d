"""Jobs that split long documents."""

import json
import signal
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from busload import JobError, embed_file
from tests.producers.jobs.files import (
    beside,
    chunks_in,
    computed,
    json_lines,
    parquet_of,
    prose,
    records_in,
    rows_done,
    write_tree,
)
from tests.support.cheap import vector_of


@pytest.fixture(scope="module")
def served(shared_stack):
    shared_stack.cheap(env={"CHEAP_RECORD": "1", "CHEAP_TOKENIZER": "1"})
    return shared_stack


def check_cheap(output, documents, words):
    texts = chunks_in(output, documents)
    assert [row["embedding"] for row in records_in(output)] == [vector_of(text).tolist() for text in texts]
    assert max(len(text.split()) for text in texts) <= words
    return texts


def test_a_job_that_is_killed_in_mid_document_goes_on_only_as_it_began(served, tmp_path):
    gated = prose("night", 700) + "\n\n" + "!gate chunks " * 9 + "\n\n" + prose("early", 100)
    documents = {"a.md": prose("red", 20), "b/gated.txt": gated, "c.md": "Short."}
    corpus, output = write_tree(tmp_path / "corpus", documents | {"a0.md": ""}), tmp_path / "out.npy"
    size = {"chunk_tokens": 20}
    job = served.start("embed", corpus, output=output, max_in_flight=64, **size)
    job.wait_for(lambda: rows_done(output) > 100)
    job.signal(signal.SIGKILL)
    job.wait()
    served.open_gate("chunks")

    def refused(reason, **options):
        with pytest.raises(JobError, match=f"{reason} has changed since the first"):
            embed_file(corpus, output, url=served.url, **size | options)

    for other in ({"chunk_tokens": 21}, {"chunk_overlap": 1}, {"chunk_tokens": None}):
        refused("the chunk size or overlap", **other)
    (corpus / "c.md").rename(corpus / "d.md")
    refused("the set of files")
    (corpus / "d.md").rename(corpus / "c.md").write_text("Edited.")
    refused("the input")
    write_tree(corpus, documents)
    checkpoint = beside(output, "partial") / "checkpoint.json"
    stored = json.loads(checkpoint.read_text())
    row, chunks, end = stored["place"]
    assert row == 2 and 0 < end < len(gated)
    checkpoint.write_text(json.dumps(stored | {"place": [row, chunks, end + 1]}))
    refused("cuts a text,")
    checkpoint.write_text(json.dumps(stored))

    summary = embed_file(corpus.rename(tmp_path / "moved"), output, url=served.url, **size)
    texts = check_cheap(output, documents, 19)
    assert (summary.rows, summary.failed, summary.resumed) == (len(texts) + 1, 1, stored["counts"]["rows"])
    assert [(row["id"], row["file"]) for row in json_lines(summary.errors)] == [("a0.md", "a0.md")]
    assert computed(served).count(texts[50]) == 1


def test_shards_keep_their_columns_and_the_kept_text_is_the_chunks(served, tmp_path):
    documents = {"a": prose("blue", 9), "b": prose("green", 9), "c": "A short one."}
    day = date(2025, 3, 1)
    shards = {
        "0.parquet": parquet_of(id=["a"], text=[documents["a"]], day=[None], rank=pa.array([1], pa.int8())),
        "1.parquet": parquet_of(
            Rank=[2.5, 3], ID=["b", "c"], Text=[documents["b"], documents["c"]], day=[day] * 2
        ),
    }
    corpus, output = write_tree(tmp_path, shards), tmp_path / "chunks.parquet"
    options = {"id_column": "id", "keep": "text,day,rank", "prompt_name": "query", "chunk_overlap": 6}
    embed_file(corpus, output, chunk_tokens=20, url=served.url, **options)
    texts = check_cheap(output, documents, 17)  # the model adds three
    assert texts[:2] == [prose("blue", 2), prose("blue", 3).partition(". ")[2]]
    table = pq.read_table(output).to_pydict()
    assert list(table) == ["id", "text", "day", "rank", "chunk", "start", "end", "embedding", "truncated"]
    assert (table["text"], set(table["day"]), set(table["rank"])) == (texts, {None, day}, {1, 2.5, 3})


def test_reuse_embeds_only_the_chunks_that_are_new(served, tmp_path):
    documents = {"a.md": prose("old", 70), "b.md": prose("edited", 70)}
    output, options = tmp_path / "out.jsonl", {"chunk_tokens": 50, "url": served.url}
    embed_file(write_tree(tmp_path, documents), output, **options)
    documents["b.md"] = "New. " + documents["b.md"]
    summary = embed_file(write_tree(tmp_path, documents), output, reuse=output, overwrite=True, **options)
    assert (len(check_cheap(output, documents, 49)), summary.reused) == (20, 19)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv", "a.parquet"])
def test_a_document_may_be_longer_than_a_requests_limit_on_one_text(served, tmp_path, name):
    text = f"{'é' * 3000}\n" * 750
    saved = {
        "a.txt": lambda: text,
        "a.jsonl": lambda: json.dumps({"id": name, "text": text}, ensure_ascii=False),
        "a.csv": lambda: f'id,text\n{name},"{text}"\n',
        "a.parquet": lambda: parquet_of(id=[name], text=[text]),
    }
    corpus, output = write_tree(tmp_path / "corpus", {name: saved[name]()}), tmp_path / "out.npy"
    embed_file(corpus, output, id_column="id", chunk_tokens=8, url=served.url)
    check_cheap(output, {name: text}, 7)


SECTIONS = ["# Fares\n\nA ticket costs two euros on every line.\n\n", "# Dogs\n\nThey travel free on a lead."]


def test_a_chunk_begins_at_a_heading(served, tmp_path):
    documents, output = {"a.md": "".join(SECTIONS)}, tmp_path / "out.jsonl"
    embed_file(write_tree(tmp_path / "corpus", documents), output, chunk_tokens=16, url=served.url)
    assert check_cheap(output, documents, 16) == SECTIONS


def test_a_chunk_that_fails_is_reported_with_its_place(served, tmp_path):
    corpus = write_tree(tmp_path / "corpus", {"a.md": "One\ntwo three.\n\n!raise four five."})
    summary = embed_file(corpus, tmp_path / "out.jsonl", chunk_tokens=5, url=served.url)
    [error] = json_lines(summary.errors)
    place = [error[name] for name in ("id", "line", "chunk", "start", "end", "text")]
    assert place == ["a.md", 4, 1, 16, 33, "!raise four five."]


def test_a_job_that_cut_texts_says_how_many_and_names_the_flag(served, tmp_path):
    corpus = write_tree(tmp_path / "corpus", {"a.md": prose("long", 200), "b.md": "Short."})
    done = served.run("embed", corpus, "-o", tmp_path / "out.npy", "--quiet", "--truncate")
    assert done.returncode == 0
    assert "cut 1 of 2 texts short" in done.stderr and "--chunk-tokens" in done.stderr


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({"chunk_overlap": 2}, "--chunk-overlap needs --chunk-tokens"),
        ({"chunk_tokens": 0}, "1 or more"),
        ({"chunk_tokens": 9, "chunk_overlap": -1}, "from 0 to less than"),
        ({"chunk_tokens": 513}, "'cheap' takes at most 512"),
        (
            {"chunk_tokens": 9, "chunk_overlap": 6, "prompt_name": "query"},
            "must be over 9, since 'cheap' adds 3",
        ),
        ({"chunk_tokens": 9, "prompt_name": "other"}, r"no such prompt_name \(it has: query\)"),
        ({"chunk_tokens": 9, "keep": "start"}, "two columns named 'start'"),
        ({"chunk_tokens": 9, "model": "bare"}, "no worker has published a tokenizer for 'bare'"),
        ({"output": "in.jsonl", "overwrite": True}, "would write over its input"),
    ],
)
def test_a_job_that_cannot_split_says_why_and_leaves_nothing(served, tmp_path, options, refusal):
    if "model" in options:
        served.cheap(name=options["model"])
    write_tree(tmp_path, {"in.jsonl": '{"text": "a", "start": 1}'})
    with pytest.raises(JobError, match=refusal):
        embed_file(tmp_path, tmp_path / options.pop("output", "out.jsonl"), url=served.url, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]
