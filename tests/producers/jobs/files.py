"""Writing a job's input, and reading its output as a user would."""

import io
import json
from contextlib import ExitStack
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from busload.producers.jobs.readers.inputs import Input
from busload.producers.jobs.readers.listing import list_files
from busload.producers.jobs.readers.rows import InputOptions
from tests.support.cheap import vector_of

FORMATS = ["jsonl", "npy", "parquet"]


def write_texts(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_tree(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def beside(output, name):
    return output.with_name(f"{output.name}.{name}")


def vectors_in(output):
    """(id, vector) of each row that has one."""
    return [(row["id"], row["embedding"]) for row in records_in(output, ["id", "embedding"])]


def vectors_for(texts, failed=()):
    return [(n, vector_of(text).tolist()) for n, text in enumerate(texts, 1) if n not in failed]


def rows_done(output):
    try:
        return json.loads((beside(output, "partial") / "checkpoint.json").read_text())["counts"]["rows"]
    except (FileNotFoundError, KeyError):
        return 0


def computed(stack):
    return [text for call in stack.calls() for text in call]


def rows_in(path, content, **options):
    """The rows of an input that holds `content`."""
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    with ExitStack() as cleanup:
        listing = list_files(str(path), options.get("input_format"), lambda _: False)
        return list(Input(listing, InputOptions(**options), path.parent, cleanup).rows())


def pairs(rows):
    """(id, text) of a good row, and (line, code) of a bad one."""
    return [(row.line, row.error.code) if row.error else (row.id, row.text) for row in rows]


def parquet_of(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


def prose(name, sentences):
    return "".join(f"The {name} bus {n} is late." + ("\n\n" if n % 7 == 6 else " ") for n in range(sentences))


def records_in(output, columns=None):
    """The rows that have a vector."""
    if output.suffix == ".npy":
        rows = zip(json_lines(beside(output, "ids.jsonl")), np.load(output), strict=True)
        return [row | {"embedding": vector.tolist()} for row, vector in rows if not row.get("failed")]
    return (
        json_lines(output)
        if output.suffix == ".jsonl"
        else pq.read_table(output, columns=columns).to_pylist()
    )


def chunks_in(output, documents):
    """The text of each chunk, once it is known that they cover the documents, in order and once each."""
    rows = records_in(output)
    by_document = [(name, list(chunks)) for name, chunks in groupby(rows, lambda row: row["id"])]
    assert [name for name, _ in by_document] == list(documents)
    for name, chunks in by_document:
        assert [row["chunk"] for row in chunks] == list(range(len(chunks)))
        assert (chunks[0]["start"], chunks[-1]["end"]) == (0, len(documents[name]))
        assert all(a["start"] < b["start"] <= a["end"] < b["end"] for a, b in pairwise(chunks))
    assert not any(row.get("truncated") for row in rows)
    return [documents[row["id"]][row["start"] : row["end"]] for row in rows]
