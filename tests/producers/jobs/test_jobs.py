"""Jobs that run to their end."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from busload import InvalidRequest, JobError, UnknownModel, embed_file, generate_file
from busload.producers.jobs import progress
from tests.producers.jobs.files import (
    FORMATS,
    beside,
    computed,
    json_lines,
    vectors_for,
    vectors_in,
    write_texts,
)
from tests.support.cheap import answer_of, vector_of
from tests.support.processes import BUSLOAD


@pytest.fixture(scope="module")
def stack(shared_stack):
    workers = [
        shared_stack.cheap(wait=False, env={"CHEAP_RECORD": "1"}),
        shared_stack.cheap("generate", wait=False),
    ]
    for worker in workers:
        shared_stack.ready(worker)
    return shared_stack


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_row_is_in_the_output_in_order_or_in_the_errors_file(stack, tmp_path, suffix):
    texts = [f"text {n}" for n in range(3000)]
    texts[0], texts[1500], texts[1501], texts[2999] = "", "!raise", "!nan", None
    output = tmp_path / f"out.{suffix}"
    summary = embed_file(write_texts(tmp_path / "in.jsonl", texts), output, url=stack.url)

    assert vectors_in(output) == vectors_for(texts, failed={1, 1501, 1502, 3000})
    errors = [(row["id"], row["line"], row["error"]["code"]) for row in json_lines(summary.errors)]
    codes = {1: "empty_input", 1501: "model_error", 1502: "not_finite", 3000: "bad_row"}
    assert errors == [(number, number, code) for number, code in codes.items()]
    assert (summary.rows, summary.failed, summary.fingerprint) == (3000, 4, "cheap-1")
    assert json.loads(beside(output, "meta.json").read_text())["fingerprint"] == "cheap-1"
    assert not beside(output, "partial").exists()
    assert not stack.redis.client.keys("celery-task-meta-*")
    if suffix == "npy":
        assert np.flatnonzero(np.isnan(np.load(output)).all(axis=1)).tolist() == [0, 1500, 1501, 2999]
    if suffix == "parquet":
        assert json.loads(pq.read_schema(output).metadata[b"busload"])["fingerprint"] == "cheap-1"


@pytest.mark.parametrize("suffix", FORMATS)
def test_an_input_without_rows_gives_an_output_without_rows(stack, tmp_path, suffix):
    (tmp_path / "in.csv").write_text("id,text\n")
    assert embed_file(tmp_path / "in.csv", tmp_path / f"out.{suffix}", url=stack.url).rows == 0
    assert vectors_in(tmp_path / f"out.{suffix}") == []


def test_the_command_reads_a_pipe_and_its_status_tells_of_failed_rows(stack, tmp_path):
    table = "Key;Body\n007;kettle\n008;\n=1+1;spoon\n"
    done = stack.run("embed", "-", "-o", tmp_path / "out.jsonl", "--id-column", "key", input=table)
    assert done.returncode == 3
    assert "3 rows" in done.stdout and "1 failed" in done.stdout and "out.jsonl.errors.jsonl" in done.stderr
    assert json_lines(tmp_path / "out.jsonl") == [
        {"id": "007", "embedding": vector_of("kettle").tolist()},
        {"id": "=1+1", "embedding": vector_of("spoon").tolist()},
    ]
    error = {"code": "empty_input", "message": "the text is empty"}
    assert json_lines(tmp_path / "out.jsonl.errors.jsonl") == [
        {"id": "008", "line": 3, "error": error, "raw": ""}
    ]


def test_kept_columns_come_through_parquet_with_their_types_and_values(stack, tmp_path):
    kept = {
        "id": pa.array([7, 8, 9], pa.int32()),
        "Sent At": pa.array([1_700_000_000_123_456_789, 0, None], pa.timestamp("ns", "Europe/Oslo")),
        "day": pa.array([date(2024, 2, 29), None, None]),
        "price": pa.array([Decimal("1.10"), None, Decimal("-3")], pa.decimal128(9, 2)),
        "hash": pa.array([2**64 - 1, 0, 1], pa.uint64()),
        "share": pa.array([0.1, 2, float("inf")], pa.float32()),
        "blob": pa.array([b"\xff", b"", None]),
        "team": pa.array(["a", "b", "a"]).dictionary_encode(),
        "view": pa.array(["a", "b", None], pa.string_view()),
        "nested": pa.array([[{"on": date(2024, 1, 2)}], [], None]),
        "map": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int8())),
        "times": pa.array([[{"at": 1}], [], None], pa.list_(pa.struct({"at": pa.timestamp("ns")}))),
        "nothing": pa.nulls(3),
    }
    source = tmp_path / "in.parquet"
    pq.write_table(pa.table(kept | {"text": ["a", "", "c"]}), source, row_group_size=2)
    for suffix in "parquet", "jsonl":
        assert embed_file(source, tmp_path / f"out.{suffix}", keep=list(kept), url=stack.url).failed == 1
    written, given = (pq.read_table(tmp_path / name, columns=list(kept)) for name in ("out.parquet", source))
    assert written.schema == given.schema and written["team"].to_pylist() == ["a", "a"]
    expected = pa.concat_tables([given.slice(0, 1), given.slice(2)])
    assert written.drop_columns("team").equals(expected.drop_columns("team"))
    assert vectors_in(tmp_path / "out.parquet") == [
        (7, vector_of("a").tolist()),
        (9, vector_of("c").tolist()),
    ]
    first = json_lines(tmp_path / "out.jsonl")[0]
    assert "23:13:20.123456789+01" in first.pop("Sent At")
    assert first.pop("times")[0]["at"].endswith("00:00:00.000000001")
    assert first == {
        "id": 7,
        "day": "2024-02-29",
        "price": 1.1,
        "hash": 2**64 - 1,
        "share": 0.1,
        "blob": "/w==",
        "team": "a",
        "view": "a",
        "nested": [{"on": "2024-01-02"}],
        "map": [["k", 1]],
        "nothing": None,
        "embedding": vector_of("a").tolist(),
    }


def test_a_long_text_is_cut_and_marked_if_the_job_asks(stack, tmp_path):
    source = write_texts(tmp_path / "in.jsonl", ["short", "word " * 3000])
    assert embed_file(source, tmp_path / "cut.jsonl", truncate=True, url=stack.url).truncated == 1
    assert [row.get("truncated") for row in json_lines(tmp_path / "cut.jsonl")] == [None, True]


@pytest.mark.parametrize("truncate", [None, False])
def test_a_cut_vector_is_not_reused_by_a_job_that_would_not_cut(stack, tmp_path, truncate):
    source, cut = write_texts(tmp_path / "in.jsonl", ["short", "word " * 3000]), tmp_path / "cut.jsonl"
    embed_file(source, cut, truncate=True, url=stack.url)
    whole = embed_file(source, tmp_path / "whole.jsonl", truncate=truncate, reuse=cut, url=stack.url)
    (failed,) = json_lines(whole.errors)
    assert (whole.reused, failed["error"]["code"], failed["text"]) == (1, "input_too_long", "word " * 3000)


def test_a_job_tells_of_its_first_long_text_while_it_still_runs(stack, tmp_path):
    source = write_texts(tmp_path / "in.jsonl", ["short", "word " * 3000, "more " * 3000, "!gate long"])
    job = stack.start("embed", source, output=tmp_path / "out.jsonl", max_in_flight=1)
    try:
        job.wait_for(lambda: "line 2" in job.log)
    finally:
        stack.open_gate("long")
    assert job.wait() == 3
    assert job.log.count("--truncate") == job.log.count("--chunk-tokens") == 1


def test_no_reader_of_lines_breaks_a_row_of_the_output(stack, tmp_path):
    texts, output = ["a\u2028b\u2029c\x85d"], tmp_path / "out.jsonl"
    embed_file(write_texts(tmp_path / "in.jsonl", texts), output, keep="text", url=stack.url)
    assert [json.loads(line)["text"] for line in output.read_text().splitlines()] == texts


def test_an_output_is_replaced_only_when_asked_and_never_by_its_own_input(stack, tmp_path):
    source, output = write_texts(tmp_path / "in.jsonl", ["a", ""]), tmp_path / "out.jsonl"
    embed_file(source, output, url=stack.url)
    write_texts(source, ["b"])
    with pytest.raises(JobError, match="--overwrite"):
        embed_file(source, output, url=stack.url)
    with pytest.raises(JobError, match="over its input"):
        embed_file(source, source, overwrite=True, url=stack.url)
    assert vectors_in(output) == vectors_for(["a"])
    assert embed_file(source, output, overwrite=True, url=stack.url).errors is None
    assert vectors_in(output) == vectors_for(["b"])
    assert not beside(output, "errors.jsonl").exists()


@pytest.mark.parametrize(
    ("call", "output", "options", "refusal"),
    [
        (embed_file, "out.csv", {}, "ends in .jsonl"),
        (embed_file, "missing/out.npy", {}, "no folder"),
        (embed_file, "out.npy", {"column": "body"}, "found: 'text'"),
        (embed_file, "out.npy", {"dimensions": 9}, "has only 8"),
        (embed_file, "out.npy", {"model": "other"}, "the known ones are 'cheap'"),
        (embed_file, "out.npy", {"encoding": "hex"}, "not a text encoding"),
        (embed_file, "out.npy", {"reuse": "nowhere.npy"}, "no nowhere.npy"),
        (generate_file, "out.npy", {}, "holds vectors"),
        (generate_file, "out.jsonl", {"temperature": 9}, "temperature"),
    ],
)
def test_a_job_that_cannot_start_says_why_and_leaves_nothing(stack, tmp_path, call, output, options, refusal):
    source = write_texts(tmp_path / "in.jsonl", ["a"])
    with pytest.raises((JobError, InvalidRequest, UnknownModel), match=refusal):
        call(source, tmp_path / output, url=stack.url, **options)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("suffix", FORMATS)
def test_reuse_computes_only_the_texts_that_are_new(stack, tmp_path, suffix):
    old = [f"{suffix} {n}" for n in range(100)]
    output = tmp_path / f"out.{suffix}"
    embed_file(write_texts(tmp_path / "old.jsonl", ["", *old]), output, url=stack.url)
    new, before = ["added", *reversed(old[:50]), "edited"], len(computed(stack))
    source = write_texts(tmp_path / "new.jsonl", new)
    assert embed_file(source, output, reuse=output, overwrite=True, url=stack.url).reused == 50
    assert sorted(computed(stack)[before:]) == ["added", "edited"]
    assert vectors_in(output) == vectors_for(new)


def test_reuse_takes_nothing_from_another_model_or_from_rows_that_were_moved(stack, tmp_path):
    texts, old = ["a", "b", "c"], tmp_path / "old.jsonl"
    source = write_texts(tmp_path / "in.jsonl", texts)
    embed_file(source, old, url=stack.url)
    assert embed_file(source, tmp_path / "narrow.npy", reuse=old, dimensions=4, url=stack.url).reused == 0

    old.write_text("".join(reversed(old.read_text().splitlines(keepends=True))))
    assert embed_file(source, tmp_path / "moved.npy", reuse=old, url=stack.url).reused == 1
    assert vectors_in(tmp_path / "moved.npy") == vectors_for(texts)

    meta = beside(old, "meta.json")
    meta.write_text(meta.read_text().replace("cheap-1", "cheap-0"))
    assert embed_file(source, tmp_path / "other.npy", reuse=old, url=stack.url).reused == 0


async def test_a_job_can_be_called_from_a_running_event_loop(stack, tmp_path):
    assert (
        embed_file(write_texts(tmp_path / "in.jsonl", ["a"]), tmp_path / "out.npy", url=stack.url).rows == 1
    )


def test_generate_answers_each_row_with_its_sampling_flags(stack, tmp_path):
    prompts = [f"question {n}" for n in range(40)]
    source = write_texts(tmp_path / "in.jsonl", [*prompts, "!raise"])
    assert stack.run("generate", source, "-o", tmp_path / "out.jsonl").returncode == 3
    answers = [{"id": n, "text": answer_of(prompt, 8)} for n, prompt in enumerate(prompts, 1)]
    assert json_lines(tmp_path / "out.jsonl") == answers

    flags = "--max-tokens", 2, "--no-chat", "--stop", "END", "--temperature", 0
    assert stack.run("generate", source, "-o", tmp_path / "out.parquet", *flags).returncode == 0
    first = pq.read_table(tmp_path / "out.parquet").to_pylist()[0]
    assert first == {"id": 1, "text": answer_of(prompts[0], 2), "truncated": True}
    options = json.loads((tmp_path / "out.parquet.meta.json").read_text())["options"]
    assert options == {"chat": False, "max_tokens": 2, "stop": ["END"], "temperature": 0}


def test_rows_are_chats_only_for_a_model_that_has_a_template(stack, tmp_path):
    variables = {"BUSLOAD_GENERATE": "base", "BUSLOAD_METRICS_PORT": "0"}
    stack.ready(stack.spawn([sys.executable, "-m", "tests.producers.jobs.base_model"], variables))
    source = write_texts(tmp_path / "in.jsonl", ["a"])
    for model, chat in ("cheap", True), ("base", False):
        assert generate_file(source, tmp_path / f"{model}.jsonl", model=model, url=stack.url).failed == 0
        assert json.loads((tmp_path / f"{model}.jsonl.meta.json").read_text())["options"]["chat"] is chat
    with pytest.raises(JobError, match="no chat template"):
        generate_file(source, tmp_path / "forced.jsonl", model="base", chat=True, url=stack.url)


def test_progress_is_plain_lines_off_a_terminal(stack, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    source = write_texts(tmp_path / "in.jsonl", ["!sleep 0.3", "!sleep 0.6"])
    embed_file(source, tmp_path / "out.npy", max_in_flight=1, progress=True, url=stack.url)
    said = capsys.readouterr().err
    assert "50%: 1 rows" in said and "rows/s" in said and " left\n" in said and "\x1b" not in said


def test_progress_is_a_bar_on_a_terminal(stack, tmp_path):
    source = write_texts(tmp_path / "in.jsonl", ["!sleep 0.3", "!sleep 0.6"])
    ours, theirs = pty.openpty()
    command = [*BUSLOAD, "embed", source, "-o", tmp_path / "out.npy", "--max-in-flight", "1"]
    environment = os.environ | stack.env | {"TERM": "xterm", "COLUMNS": "100", "PYTHONIOENCODING": "utf-8"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with os.fdopen(ours, "rb", 0) as terminal, suppress(OSError):
            while more := terminal.read(4096):
                shown += more
    assert "━" in shown.decode() and b"rows/s" in shown and b" left" in shown
