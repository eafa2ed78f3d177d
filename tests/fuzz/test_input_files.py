"""A job's input files, sound and damaged, in every format."""

import csv
import gzip
import io
import json
from contextlib import suppress

import orjson
import pyarrow as pa
import pytest
from hypothesis import strategies as st

from busload import JobError
from busload.producers.jobs.columns import to_json
from tests.fuzz.fuzzing import altered, fuzz, spliced
from tests.producers.jobs.files import pairs, parquet_of, rows_in

SYNTAX = [
    b'"',
    b",",
    b";",
    b"\t",
    b"\n",
    b"\r",
    b"\0",
    b"\x1a",
    b"\xff",
    b"\xef\xbb\xbf",
    b"\xed\xa0\xbd",
    b"text",
    b"[",
    b"]",
]
FLAGS = {
    "column": st.sampled_from(["text", "id", "1", ""]),
    "id_column": st.sampled_from(["id", "id", "text", ""]),
    "template": st.sampled_from(["{id}: {text}", "{TEXT}", "{1}{{", "{}"]),
    "keep": st.sampled_from([["id"], ["text", "ID"], ["2"], [""]]),
    "input_format": st.sampled_from(["text", "document", "jsonl", "csv", "parquet"]),
    "encoding": st.sampled_from(["utf-8", "utf-16", "utf-32-be", "cp1252", "sjis", "iso2022_jp", "utf-7"]),
    "delimiter": st.sampled_from([",", " ", "tab", "\0"]),
    "header_line": st.integers(0, 4),
    "quotes": st.booleans(),
}


def as_table(rows, delimiter):
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows([("id", "text"), *rows])
    return file.getvalue()


def as_jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


WRITERS = {
    "a.csv": lambda rows: as_table(rows, ","),
    "a.tsv": lambda rows: as_table(rows, "\t"),
    "a.jsonl": lambda rows: as_jsonl({"id": id, "text": text} for id, text in rows),
    "a.json": lambda rows: json.dumps(
        [{"id": id, "text": text} for id, text in rows], indent=len(rows) % 3 or None
    ),
}

letters = st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from('ab ,;\t|"\n\ufeff\u2028\x0c')
tables = st.lists(st.text(letters, min_size=1, max_size=12), min_size=1, max_size=4).map(
    lambda texts: [(f"0{number}", text) for number, text in enumerate(texts)]
)
encodings = st.sampled_from(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-32"])


@st.composite
def sound_files(draw):
    name, rows = draw(st.sampled_from(list(WRITERS))), draw(tables)
    content = WRITERS[name](rows).encode(draw(encodings))
    return name, gzip.compress(content, mtime=0) if draw(st.integers(0, 3)) == 3 else content, rows


RECORDS = [{"id": 1, "text": "a kettle"}, {"id": "b", "text": "a spoon"}]
text_files = spliced(sound_files().map(lambda file: file[1]), SYNTAX)
odd_jsonl = altered(st.just(RECORDS)).map(lambda records: as_jsonl(records).encode())
parquet_files = spliced(
    st.just(parquet_of(id=["a", "b", "c"], text=["a kettle", None, "é"])), [b"\0", b"\xff"]
)
few_flags = st.lists(st.sampled_from(list(FLAGS)), max_size=2).flatmap(
    lambda names: st.fixed_dictionaries({name: FLAGS[name] for name in names})
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("inputs")


@fuzz(file=sound_files())
def test_a_sound_file_gives_back_the_rows_that_were_written(folder, file):
    name, content, rows = file
    try:
        found = rows_in(folder / name, content, id_column="id")
    except JobError as refusal:
        assert name == "a.tsv" and "--quotes" in refusal.message
        found = rows_in(folder / name, content, id_column="id", quotes=True)
    assert pairs(found) == rows


@fuzz(texts=st.lists(st.text('a" ', min_size=1, max_size=4).filter(str.strip)))
def test_a_table_without_quoting_never_loses_a_row_in_silence(folder, texts):
    content = "id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts))
    with suppress(JobError):
        assert len(rows_in(folder / "a.tsv", content)) == len(texts)
    assert [row.text for row in rows_in(folder / "a.tsv", content, quotes=False)] == texts


@fuzz(name=st.sampled_from([*WRITERS, "a.txt", "a"]), content=text_files | odd_jsonl, flags=few_flags)
def test_any_text_file_is_refused_or_gives_rows_that_can_be_sent_and_reported(folder, name, content, flags):
    check_rows(folder / name, content, **flags)


@fuzz(content=parquet_files)
def test_any_parquet_file_is_refused_or_gives_rows_that_can_be_sent_and_reported(folder, content):
    check_rows(folder / "a.parquet", content, id_column="id")
    check_rows(folder / "a.parquet", content, template="{id} {text}", keep=["id", "text"])


def check_rows(path, content, **flags):
    try:
        rows = rows_in(path, content, **flags)
    except JobError:
        return
    lines = [row.line for row in rows]
    assert lines == sorted(set(lines))
    for row in rows:
        assert row.error or (row.text and type(row.id) in (str, int))
        kept = [row.id, row.text, row.error and row.error.message]
        assert orjson.loads(orjson.dumps(kept)) == kept
        assert list(orjson.loads(to_json(row.kept))) == list(row.kept)


@pytest.mark.parametrize(
    "ids",
    [pa.array([b"\xff", b"b"]).view(pa.string()), pa.array([2**31 - 1, 0], pa.date32())],
    ids=["text", "date"],
)
def test_a_parquet_id_that_cannot_be_read_spoils_only_its_row(folder, ids):
    rows = rows_in(folder / "a.parquet", parquet_of(id=ids, text=["a", "b"]), id_column="id")
    assert [(row.text, row.error and row.error.code) for row in rows] == [("a", "bad_row"), ("b", None)]


@pytest.mark.parametrize(("encoding", "content"), [("iso2022_jp", b"a\n\x1b$B\x7f\x7f\n"), ("idna", b"a\n")])
def test_a_file_that_its_encoding_cannot_get_through_is_refused(folder, encoding, content):
    with pytest.raises(JobError, match="check --encoding"):
        rows_in(folder / "a.txt", content, encoding=encoding)


def test_a_parquet_file_with_a_column_name_that_is_not_utf8_is_refused(folder):
    with pytest.raises(JobError, match="not a whole Parquet file"):
        rows_in(folder / "a.parquet", parquet_of(text=["a"]).replace(b"text", b"\xffext"))
