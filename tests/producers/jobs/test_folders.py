"""A folder or a glob as a job's input: shards in any format, or documents."""

import gzip
import os
from contextlib import ExitStack

import pytest

from busload import JobError
from busload.producers.jobs.destination import files_of
from busload.producers.jobs.readers.inputs import Input
from busload.producers.jobs.readers.listing import list_files
from busload.producers.jobs.readers.rows import InputOptions
from tests.producers.jobs.files import pairs, parquet_of, write_tree
from tests.producers.jobs.test_readers import CLEAN, JSONL, ROWS, SAVED

OPEN_FILES = ExitStack()


@pytest.fixture(autouse=True)
def _close_files():
    with OPEN_FILES:
        yield


def opened(path, output=None, **options):
    listing = list_files(str(path), options.get("input_format"), files_of(output))
    return Input(listing, InputOptions(**options), path.parent, OPEN_FILES)


def rows_of(path, **options):
    return pairs(opened(path, **options).rows())


def test_shards_of_any_format_are_read_in_the_order_of_their_paths_and_numbered_through(tmp_path):
    shards = {
        "b/part.parquet": parquet_of(text=["d"]),
        "a.csv": "id;Text\n1;a\n2;\n",
        "b/empty.jsonl": "",
        "b.jsonl.gz": gzip.compress(b'{"text": "c"}\n'),
        "out.jsonl": '{"text": "e"}\n',
    }
    others = ["_SUCCESS", "_delta_log/0.json", ".hidden.csv", ".git/a.csv", "a.png", "out.jsonl.meta.json"]
    write_tree(tmp_path, shards | dict.fromkeys(others, "text\nnot this\n"))
    os.mkfifo(tmp_path / "pipe.csv")
    folder = opened(tmp_path)
    rows = list(folder.rows())
    assert pairs(rows) == [(1, "a"), (3, "empty_input"), (3, "c"), (4, "d"), (5, "e")]
    assert rows[1].file == "a.csv"
    assert "leaving out 3 of its 8 files, such as '_SUCCESS'" in folder.notes
    assert rows_of(tmp_path / "**/*.par*") == rows_of(tmp_path / "[b]") == [(1, "d")]


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_the_way_a_file_was_saved_changes_no_shard_and_no_document(tmp_path, save):
    write_tree(tmp_path / "shards", {"a.csv": save(CLEAN), "b.jsonl": save(JSONL), "c.csv": CLEAN})
    assert rows_of(tmp_path / "shards", id_column="id") == 3 * ROWS
    saved = save(text := "# Un café – 5 €\n\nid,text\nShe left.\n")
    write_tree(tmp_path / "documents", {"a/b.MD": saved})
    expected = saved if isinstance(saved, str) and "\r" not in saved else text
    assert rows_of(tmp_path / "documents") == [("a/b.MD", expected)]


def test_text_files_are_documents_in_a_folder_and_lines_alone_unless_the_format_is_given(tmp_path):
    write_tree(tmp_path, {"a.txt": "one\ntwo\n", "b/c.md": "three", "d[1].log": "four\nfive"})
    documents = [("a.txt", "one\ntwo\n"), ("b/c.md", "three")]
    assert rows_of(tmp_path) == rows_of(tmp_path / "*", id_column="id") == documents
    assert rows_of(tmp_path, template="{id}: {text}")[1] == ("b/c.md", "b/c.md: three")
    assert rows_of(tmp_path, input_format="text") == [(1, "one"), (2, "two"), (3, "three")]
    assert rows_of(tmp_path / "a.txt") == [(1, "one"), (2, "two")]
    assert rows_of(tmp_path / "a.txt", input_format="document") == documents[:1]
    assert rows_of(tmp_path / "d[1].log") == rows_of(tmp_path / "*.log") == [(1, "four"), (2, "five")]
    assert rows_of(tmp_path / "*.log", input_format="document") == [("d[1].log", "four\nfive")]


def test_a_document_that_cannot_be_read_fails_alone(tmp_path):
    documents = {
        "a.txt": "",
        "b.txt": b"%PDF-1.7",
        "c.txt": "é è à ù".encode() + b"\xff",
        "d.txt": bytes(2000),
        "e.txt.gz": gzip.compress(b"cut short")[:-4],
        "f.txt": "x" * 1_000_001,
        "g\udcff.txt": "sound",
    }
    write_tree(tmp_path, documents)
    (tmp_path / "h.txt").symlink_to("nowhere")
    found = {row.id: row.error and row.error.code for row in opened(tmp_path).rows()}
    codes = ["empty_input", "bad_row", "bad_encoding", "bad_encoding", "bad_row", "request_too_large"]
    assert found == dict(zip(documents, codes, strict=False)) | {"g\ufffd.txt": None, "h.txt": "bad_row"}


@pytest.mark.parametrize(
    ("files", "pattern", "options", "refusal"),
    [
        ({".a.csv": CLEAN}, "", {}, "the folder has no files"),
        ({"a.csv": CLEAN}, "*.tsv", {}, "no file matches it"),
        ({"part-0": CLEAN}, "", {}, "no file's name tells its format .* pass --input-format"),
        ({"README.md": "a", "a.csv": CLEAN}, "", {}, r"both documents \('README.md'\) and shards"),
        ({"a.csv": CLEAN, "b.csv": "text\na\n"}, "", {"id_column": "id"}, "b.csv: there is no 'id' column"),
        ({"a.csv": CLEAN, "b.parquet": b"PAR1\x15"}, "", {}, "b.parquet: it is not a whole Parquet file"),
        ({"a.csv": CLEAN, "b.csv": "id,author\n1,Ann\n"}, "", {}, "b.csv: its text seems to be in 'author'"),
        ({"a.md": "a"}, "", {"keep": ["title"]}, r"no 'title' column \(found: 'id', 'text'\)"),
    ],
)
def test_a_fault_of_the_folder_or_of_any_shard_is_found_before_any_row(
    tmp_path, files, pattern, options, refusal
):
    with pytest.raises(JobError, match=refusal):
        opened(write_tree(tmp_path, files) / pattern, **options)


def test_a_format_picks_its_own_files_or_else_all(tmp_path):
    write_tree(
        tmp_path, {"a/README.md": "a", "a/b.csv": "text\nb", "c/part-0": "text\nc", "c/_SUCCESS": "x\ny"}
    )
    assert rows_of(tmp_path / "a", input_format="csv") == [(1, "b")]
    assert rows_of(tmp_path / "c", input_format="csv") == [(1, "c")]


def test_a_jobs_own_files_are_not_its_input(tmp_path):
    made = ["out.jsonl", "out.jsonl.meta.json", "out.jsonl.partial/rows.jsonl"]
    write_tree(tmp_path, dict.fromkeys([*made, "a.md"], "a"))
    assert rows_of(tmp_path, output=tmp_path / "out.jsonl") == [("a.md", "a")]


def test_another_jobs_output_is_a_shard_and_its_other_files_are_not(tmp_path):
    others = ["a.csv.meta.json", "a.csv.answers", "a.csv.errors.jsonl", "b.parquet.partial/rows.jsonl"]
    write_tree(tmp_path, dict.fromkeys(others, '{"text": "other"}') | {"a.csv": "text\na"})
    assert rows_of(tmp_path) == rows_of(tmp_path / "**", input_format="csv") == [(1, "a")]
    assert rows_of(tmp_path / "*.errors.jsonl") == [(1, "other")]


def test_a_file_that_changes_before_or_while_it_is_read_is_noticed(tmp_path):
    write_tree(tmp_path, {"a.csv": "text\na\n", "b.csv": "text\nb\n"})
    early, late = opened(tmp_path), opened(tmp_path)
    rows = late.rows()
    assert [next(rows).text for _ in range(2)] == ["a", "b"]
    write_tree(tmp_path, {"b.csv": "text\nchanged\n"})
    with pytest.raises(JobError, match=r"b\.csv: it has changed since the job began"):
        list(early.rows())
    list(rows)
    assert late.has_changed
