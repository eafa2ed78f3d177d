"""From an input's columns to an output's, with no model in between."""

import csv
import io
import json
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from busload import JobError
from busload.producers.jobs.columns import ID, Column, plain, to_json
from busload.producers.jobs.readers.rows import InputRow
from busload.producers.jobs.work.schema import AnswerSchema
from busload.producers.jobs.writers import parquet
from busload.producers.jobs.writers.base import OUTPUT, OutputRow
from busload.producers.jobs.writers.table import CsvWriter
from tests.producers.jobs.files import pairs, parquet_of, rows_in
from tests.producers.jobs.test_readers import SAVED

TABLE = 'id,Subject,Order No\n007,"Café, {Order No}",5\n008,"two\nlines",\n'
RECORDS = [
    {"id": "007", "Subject": "Café, {Order No}", "Order No": "5"},
    {"id": "008", "subject": "two\nlines", "order no": ""},
]
OPTIONS = {"template": "{subject} #{ORDER NO}", "keep": ["ID", "order_no"]}
ROWS = [
    ("Café, {Order No} #5", {"id": "007", "Order No": "5"}),
    ("two\nlines #", {"id": "008", "Order No": ""}),
]


def as_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_the_way_a_file_was_saved_changes_no_templated_text_and_no_kept_cell(tmp_path, save):
    titled = "Tickets, March\n\n" + TABLE
    for name, text in ("a.csv", TABLE), ("piped", titled), ("a.jsonl", as_lines(RECORDS)):
        assert [(row.text, row.kept) for row in rows_in(tmp_path / name, save(text), **OPTIONS)] == ROWS


def test_a_template_spells_out_values_of_any_type_and_fails_only_a_row_with_nothing_to_say(tmp_path):
    records = [
        {"a": 1.5, "b": [True]},
        {"a": None, "b": "x"},
        {"a": None, "b": ""},
        {"b": "x"},
        {"a": 10**30, "b": 0},
    ]
    assert pairs(rows_in(tmp_path / "a.jsonl", as_lines(records), template="{a}|{b} }{")) == [
        (1, "1.5|[true] }{"),
        (2, "|x }{"),
        (3, "empty_input"),
        (4, "bad_row"),
        (5, f"{10**30}|0 }}{{"),
    ]
    content = parquet_of(a=[7, None], b=[b"caf\xc3\xa9", b"\xff"])
    assert pairs(rows_in(tmp_path / "a.parquet", content, template="{a} {b}")) == [
        (1, "7 café"),
        (2, "bad_encoding"),
    ]
    assert pairs(rows_in(tmp_path / "a.txt", "a bus\n", template="Review: {text}")) == [(1, "Review: a bus")]


def test_a_kept_column_of_json_lines_may_be_rare_and_keeps_every_digit(tmp_path):
    records = [*[{"text": "a"}] * 200, {"text": "b", "late": [10**30]}]
    too_deep = '{"text": "c", "late": ' + "[" * 500 + "]" * 500 + "}"
    *rows, last = rows_in(tmp_path / "a.jsonl", as_lines(records) + too_deep, keep=["late"])
    assert [json.loads(to_json(row.kept))["late"] for row in rows] == [*[None] * 200, [10**30]]
    assert "too deeply" in last.error.message


def written(writer, folder, segments):
    """The output of a writer that is given these lists of kept cells, one list at a time."""
    for name in writer.files:
        (folder / name).write_bytes(writer.opening().get(name, b""))
    for segment in segments:
        for name, addition in writer.additions(
            [OutputRow(InputRow(1, 1, "a", kept=c), {}) for c in segment]
        ).items():
            with (folder / name).open("ab") as file:
                file.write(addition)
    writer.finish(folder, 0, b"{}")
    return folder / OUTPUT


@pytest.mark.parametrize(
    ("values", "arrow_type", "stored"),
    [
        ([None, 1, 2], pa.int64(), None),
        ([1, 2.5], pa.float64(), None),
        ([[], ["a"]], pa.list_(pa.string()), None),
        (
            [{"a": 1}, {"b": True}],
            pa.struct({"a": pa.int64(), "b": pa.bool_()}),
            [{"a": 1, "b": None}, {"a": None, "b": True}],
        ),
        ([1, "a", [True], None], pa.string(), ["1", "a", "[true]", None]),
        ([2**53 + 1, 0.5], pa.string(), ["9007199254740993", "0.5"]),
        ([0.5, 2**53 + 1], pa.string(), ["0.5", "9007199254740993"]),
        ([2**53 + 1, 1], pa.int64(), None),
        ([{}], pa.string(), ["{}"]),
    ],
)
def test_a_column_from_json_gets_the_parquet_type_that_holds_all_its_values(
    tmp_path, values, arrow_type, stored
):
    writer = parquet.ParquetWriter([ID, Column("x")], None)
    column = pq.read_table(written(writer, tmp_path, [[{"x": value} for value in values]]))["x"]
    assert (column.type, column.to_pylist()) == (arrow_type, stored or values)


def test_cells_from_parquet_stay_with_their_rows_across_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_BYTES", 4000)
    content = parquet_of(text=["a"] * 30, x=pa.array(range(30), pa.int16()))
    cells = [row.kept for row in rows_in(tmp_path / "a.parquet", content, keep=["x"])]
    writer = parquet.ParquetWriter([ID, Column("x", arrow_type=pa.int16())], None)
    file = pq.ParquetFile(written(writer, tmp_path, [cells[:1], [], cells[1:12], cells[12:15], cells[15:]]))
    assert file.num_row_groups > 1 and file.read()["x"].to_pylist() == [plain(cell["x"]) for cell in cells]


def as_csv(text, name="x"):
    writer = CsvWriter([ID, Column(name)], None)
    added = writer.additions([OutputRow(InputRow(1, 1, "a", kept={name: text}), {})])
    return (writer.opening()[OUTPUT] + added[OUTPUT]).decode()


def cells_of(content, delimiter=","):
    return list(csv.reader(io.StringIO(content, newline=""), delimiter=delimiter))


@pytest.mark.parametrize(
    "text", ["=1+1", "+SUM(A1)", "-2+3", "@A1", "\t=1", "\r=1", "  =1", "\0=1", "＝1", "-1;-2"]
)
def test_a_cell_or_a_heading_that_a_spreadsheet_would_run_is_marked_as_text(text):
    (_, heading), (_, cell) = cells_of(as_csv(text, text))
    assert heading == cell and cell[0] == "'" and cell.replace("'", "") == text


@pytest.mark.parametrize("text", ["-5", "+1.5e3", "007", "a=b", 'Café, "no"', "Do:\n- this (now)\n====", " "])
def test_any_other_cell_is_written_as_it_is_after_a_byte_order_mark(text):
    assert cells_of(as_csv(text)) == [["\ufeffid", "x"], ["1", text]]


@given(
    st.lists(st.sampled_from([*'=+-@,;\t\r\n" a', "CALL("]), max_size=8).map("".join), st.sampled_from(",;\t")
)
def test_no_cell_calls_a_function_whichever_separator_a_spreadsheet_expects(text, delimiter):
    for row in cells_of(as_csv(text), delimiter):
        for cell in row:
            first_line = cell.replace("\r", "\n").replace("\t", "\n").replace(";", "\n").partition("\n")[0]
            assert not (cell.lstrip(" ").startswith(tuple("=+-@")) and "CALL(" in first_line), cell


class Place(BaseModel):
    town: str
    within: "Place | None" = None


class Facts(BaseModel):
    mood: Literal["good", "bad"]
    stars: Literal[1, 2] | None
    size: int | float
    anything: int | str
    counts: dict[str, int]
    places: list[Place]


def test_a_pydantic_models_schema_gives_its_fields_types():
    schema = AnswerSchema(Facts.model_json_schema())
    assert schema.types == {
        "mood": str,
        "stars": int,
        "size": float,
        "anything": object,
        "counts": object,
        "places": [{"town": str, "within": object}],
    }
    assert schema.closed["$defs"]["Place"]["additionalProperties"] is False
    assert AnswerSchema(Place.model_json_schema()).types == {"town": str, "within": object}


@pytest.mark.parametrize(
    "schema",
    [
        [],
        {},
        {"properties": []},
        {"properties": {"a": {"type": "text"}}},
        {"properties": {"a": {"$ref": "b.json"}}},
        {"$ref": "#"},
    ],
)
def test_a_schema_that_gives_no_columns_is_refused(schema):
    with pytest.raises(JobError, match="--schema"):
        AnswerSchema(schema)


def test_a_misspelled_type_in_a_schema_is_named():
    with pytest.raises(JobError, match="'Integer' is no type"):
        AnswerSchema({"properties": {"stars": {"type": "Integer"}}})
