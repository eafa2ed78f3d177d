"""`busload run`: what a task is given, and what each format makes of its outputs."""

import csv
import json
import signal
from decimal import Decimal

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from busload import JobError, embed_file, run_file
from busload.producers.jobs.columns import ID, TASK_OUTPUT, tagged
from busload.producers.jobs.readers.rows import InputRow
from busload.producers.jobs.writers.base import OUTPUT, JsonlWriter, OutputRow
from busload.producers.jobs.writers.parquet import ParquetWriter
from busload.producers.jobs.writers.table import CsvWriter
from busload.wire.tagged import unpack
from tests.producers.jobs.files import beside, computed, json_lines, parquet_of, rows_done, rows_in

MIRROR = "tests.producers.jobs.mirror:mirror"


@pytest.fixture(scope="module")
def served(shared_stack):
    models = shared_stack.folder / "models.toml"
    models.write_text(f'[models.namesake]\ntask = "{MIRROR}"')  # which has the same fingerprint
    shared_stack.worker(task=MIRROR, models=models)
    return shared_stack


def write_inputs(path, inputs):
    path.write_bytes(b"".join(orjson.dumps({"input": tagged(each)}) + b"\n" for each in inputs))
    return path


def mirrored(stack, output, inputs, **options):
    source = write_inputs(output.with_name("in.jsonl"), inputs)
    return run_file("mirror", source, output, url=stack.url, **options)


def outputs_in(path):
    return [row["output"] for row in json_lines(path)]


@pytest.mark.parametrize(
    ("name", "content", "options", "inputs"),
    [
        ("a.txt", "a bus\n7\n", {}, ["a bus", "7"]),
        ("a.csv", "id,size\na,007\nb,\n", {}, ["007", ""]),
        ("a.csv", "Size,Name,x\n1,bus,y\n", {"columns": "name,size"}, [{"name": "bus", "size": "1"}]),
        ("a.csv", "size,name,\n1,bus,\n", {"whole_row": True}, [{"size": "1", "name": "bus"}]),
        ("a.csv", "size,name\n1,bus\n", {"template": "{name} {size}"}, ["bus 1"]),
        (
            "a.jsonl",
            '{"x": null}\n{"x": {"y": [1.5]}}\n{"y": 1}\n',
            {"column": "x"},
            [None, {"y": [1.5]}, "bad_row"],
        ),
        ("a.jsonl", '{"text": "a", "input": 1}\n', {}, [1]),
        ("a.jsonl", '{"a": 1}\n' * 200 + '{"b": 2}', {"whole_row": True}, [{"a": 1}] * 200 + [{"b": 2}]),
        (
            "a.jsonl",
            f"null\n[1, 2]\noops\n{2**63}\n{2**64}\n",
            {},
            [None, [1, 2], "bad_row", 2**63, str(2**64)],
        ),
        ("a.jsonl", '["a", "b"]\n', {}, [["a", "b"]]),
        ("a.json", "[1, [2, 3]]", {}, [1, [2, 3]]),
        ("a.parquet", parquet_of(id=[1, 2], x=[b"\xff", None]), {}, [b"\xff", None]),
        ("a.parquet", parquet_of(x=[[1, 2], []]), {}, [[1, 2], []]),
        ("a.parquet", parquet_of(x=[Decimal("0.10")]), {}, ["0.10"]),
        (
            "a.parquet",
            parquet_of(x=[{"y": [b"a"]}], z=["b"]),
            {"whole_row": True},
            [{"x": {"y": [b"a"]}, "z": "b"}],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 10 else "",
)
def test_a_row_gives_the_task_a_value_of_its_own_type(tmp_path, name, content, options, inputs):
    if "columns" in options:
        options = {"columns": options["columns"].split(",")}
    rows = rows_in(tmp_path / name, content, takes_values=True, **options)
    assert [row.error.code if row.error else unpack(orjson.loads(row.text)) for row in rows] == inputs


def test_of_several_columns_none_is_guessed(tmp_path):
    with pytest.raises(JobError, match="name one with --column, several with --columns, or pass --whole-row"):
        rows_in(tmp_path / "a.csv", "name,size\nbus,12\n", takes_values=True)


def test_the_upper_of_two_header_rows_does_not_name_a_whole_row(tmp_path):
    with pytest.raises(JobError, match="a column has text but no name"):
        rows_in(
            tmp_path / "a.csv", "Details,,Values\nid,name,size\na,bus,1\n", takes_values=True, whole_row=True
        )


MIXED = [None, "5", 5, {"a": [1.5]}, b"\xff", np.eye(2, dtype=np.int8)]


def test_json_lines_hold_any_output(served, tmp_path):
    summary = mirrored(served, tmp_path / "out.jsonl", MIXED)
    assert outputs_in(summary.output) == [None, "5", 5, {"a": [1.5]}, "/w==", [[1, 0], [0, 1]]]


def test_csv_holds_any_output_as_text(served, tmp_path):
    with mirrored(served, tmp_path / "out.csv", MIXED).output.open(encoding="utf-8-sig") as file:
        cells = [row["output"] for row in csv.DictReader(file)]
    assert cells == ["", "5", "5", '{"a":[1.5]}', "/w==", "[[1,0],[0,1]]"]


def test_parquet_holds_outputs_of_no_common_type_as_exact_json(served, tmp_path):
    cells = pq.read_table(mirrored(served, tmp_path / "out.parquet", MIXED).output)["output"].to_pylist()
    assert repr([cell and unpack(json.loads(cell)) for cell in cells]) == repr(MIXED)


def written(writer_type, folder, outputs):
    writer = writer_type([ID, TASK_OUTPUT], None)
    stored = orjson.loads(orjson.dumps([tagged(output) for output in outputs]))
    additions = writer.additions([OutputRow(InputRow(1, 1, ""), {"output": each}) for each in stored])
    for name in writer.files:
        (folder / name).write_bytes(writer.opening().get(name, b"") + additions[name])
    writer.finish(folder, len(outputs), b"{}")
    return folder / OUTPUT


@pytest.mark.parametrize(
    ("outputs", "arrow_type", "stored"),
    [
        ([None, b"\xff"], pa.binary(), None),
        ([None, 1, 0.5], pa.float64(), None),
        ([1, 2**63], pa.string(), ["1", str(2**63)]),
        ([[], np.ones(2, ">f4")], pa.list_(pa.float32()), [[], [1, 1]]),
        ([np.ones((1, 2), np.uint8)], pa.list_(pa.list_(pa.uint8())), [[[1, 1]]]),
        ([np.ones(1, np.float32), [0.1]], pa.list_(pa.float64()), [[1], [0.1]]),
        ([np.array(["a"])], pa.list_(pa.string()), [["a"]]),
        ([{"a": b"x"}, {}], pa.struct({"a": pa.binary()}), [{"a": b"x"}, {"a": None}]),
    ],
)
def test_outputs_get_the_parquet_type_that_holds_them_all(tmp_path, outputs, arrow_type, stored):
    column = pq.read_table(written(ParquetWriter, tmp_path, outputs))["output"]
    assert (column.type, column.to_pylist()) == (arrow_type, stored or outputs)


SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary()
ARRAYS = npst.arrays(npst.scalar_dtypes(), npst.array_shapes(min_dims=0, min_side=0, max_side=2))
KEYS = st.sampled_from(["a", "", "__dict__"])
OUTPUTS = st.recursive(
    SCALARS | ARRAYS, lambda each: st.lists(each) | st.dictionaries(KEYS, each), max_leaves=4
)


@settings(max_examples=40)
@given(outputs=st.lists(OUTPUTS, max_size=3))
def test_no_mix_of_outputs_costs_a_format_a_row(tmp_path_factory, outputs):
    folder = tmp_path_factory.mktemp("mix")
    assert len(json_lines(written(JsonlWriter, folder, outputs))) == len(outputs)
    assert pq.read_metadata(written(ParquetWriter, folder, outputs)).num_rows == len(outputs)
    with written(CsvWriter, folder, outputs).open(encoding="utf-8-sig", newline="") as file:
        assert len(list(csv.DictReader(file))) == len(outputs)


def test_arrays_are_stacked_in_their_own_type(served, tmp_path):
    arrays = np.arange(18, dtype=np.uint8).reshape(3, 2, 3)
    stacked = np.load(mirrored(served, tmp_path / "out.npy", arrays).output)
    np.testing.assert_array_equal(stacked, arrays, strict=True)


def test_a_late_output_widens_the_arrays_type(served, tmp_path):
    assert np.load(mirrored(served, tmp_path / "out.npy", [1, 2, 0.5]).output).tolist() == [1, 2, 0.5]


def test_an_output_that_an_array_cannot_hold_fails_but_need_not_be_made_again(served, tmp_path):
    outputs = [None, [0.5, 1], [1], ["!fail"], [2, 3]]
    summary = mirrored(served, tmp_path / "out.npy", outputs)
    missing = [np.nan, np.nan]
    np.testing.assert_array_equal(np.load(summary.output), [missing, [0.5, 1], missing, missing, [2, 3]])
    assert [row["id"] for row in json_lines(beside(summary.output, "ids.jsonl")) if "failed" in row] == [
        1,
        3,
        4,
    ]
    again = mirrored(served, tmp_path / "out.jsonl", outputs, reuse=summary.output)
    assert (again.reused, outputs_in(again.output)) == (4, [None, [0.5, 1], [1], [2, 3]])


def test_a_row_that_makes_its_batch_raise_fails_alone(served, tmp_path):
    (source := tmp_path / "in.parquet").write_bytes(
        parquet_of(id=["a", "b", "c"], x=[["1"], ["!fail"], ["3"]], note=[b"x", b"y", b"z"])
    )
    output = tmp_path / "out.jsonl"
    job = served.run("run", "mirror", source, "-o", output, "--column", "x", "--keep", "id,note")
    assert job.returncode == 3, job.stderr
    assert json_lines(output) == [
        {"id": "a", "note": "eA==", "output": ["1"]},
        {"id": "c", "note": "eg==", "output": ["3"]},
    ]
    [error] = json_lines(beside(output, "errors.jsonl"))
    assert (error["id"], error["input"], error["note"]) == ("b", ["!fail"], "eQ==")


def test_the_errors_file_is_a_later_jobs_input(served, tmp_path):
    refused = mirrored(served, tmp_path / "out.npy", [1, b"\xff"])
    retry = run_file("mirror", refused.errors, tmp_path / "retry.parquet", id_column="id", url=served.url)
    assert pq.read_table(retry.output).to_pylist() == [{"id": 2, "output": b"\xff"}]


def test_an_input_that_cannot_be_sent_fails_alone(served, tmp_path):
    (source := tmp_path / "in.jsonl").write_text("1\n" + "[" * 100 + "]" * 100 + '\n{"__dict__": 1}\n')
    summary = run_file("mirror", source, tmp_path / "out.jsonl", url=served.url)
    assert (outputs_in(summary.output), [row["line"] for row in json_lines(summary.errors)]) == ([1], [2, 3])


def test_reuse_runs_only_the_inputs_that_changed(served, tmp_path):
    first = mirrored(served, tmp_path / "first.csv", ["old", b"\xff"])
    second = mirrored(served, tmp_path / "second.parquet", [b"\xff", b"new"], reuse=first.output)
    assert (second.reused, pq.read_table(second.output)["output"].to_pylist()) == (1, [b"\xff", b"new"])


def test_another_command_does_not_reuse_a_tasks_output(served, tmp_path):
    first = mirrored(served, tmp_path / "first.jsonl", ["a"])
    with pytest.raises(JobError, match="it takes an output of `busload embed`"):
        embed_file(tmp_path / "in.jsonl", tmp_path / "out.npy", reuse=first.output, url=served.url)


def test_another_task_with_the_same_fingerprint_reuses_nothing(served, tmp_path):
    first = mirrored(served, tmp_path / "first.jsonl", ["a"])
    second = run_file(
        "namesake", tmp_path / "in.jsonl", tmp_path / "out.csv", reuse=first.output, url=served.url
    )
    assert (second.fingerprint, second.reused) == (first.fingerprint, 0)


def killed_job(stack, output, inputs):
    """One that has committed the rows before its gate."""
    job = stack.start(
        "run", "mirror", write_inputs(output.with_name("in.jsonl"), inputs), output=output, max_in_flight=1
    )
    job.wait_for(lambda: rows_done(output) > 0)
    job.signal(signal.SIGKILL)
    job.wait()


def test_a_killed_job_goes_on_with_the_shape_that_it_began_with(served, tmp_path):
    output, inputs = tmp_path / "out.npy", [[1, 2], "!gate shape", [3], [4, 5]]
    try:
        killed_job(served, output, inputs)
    finally:
        served.open_gate("shape")
    assert mirrored(served, output, inputs).resumed == 1
    assert np.load(output).tolist() == [[1, 2], [0, 0], [0, 0], [4, 5]]


def test_another_task_with_the_same_fingerprint_does_not_resume(served, tmp_path):
    try:
        killed_job(served, tmp_path / "out.jsonl", ["a", "!gate namesake"])
    finally:
        served.open_gate("namesake")
    with pytest.raises(JobError, match="the task has changed, from 'mirror' to 'namesake'"):
        run_file("namesake", tmp_path / "in.jsonl", tmp_path / "out.jsonl", url=served.url)


@pytest.mark.slow
def test_a_new_version_does_not_resume_the_old_ones_work(stack, tmp_path):
    stack.worker(task=MIRROR)
    killed_job(stack, tmp_path / "out.jsonl", ["b", "!gate version"])
    stack.worker(task=MIRROR, name="second", env={"MIRROR_VERSION": "2"})
    with pytest.raises(JobError, match="fingerprint has changed"):
        run_file("second", tmp_path / "in.jsonl", tmp_path / "out.jsonl", url=stack.url)


@pytest.mark.slow
def test_a_task_with_no_worker_is_given_only_the_files_rows(stack, tmp_path):
    stack.worker(task=MIRROR).stop()
    job = stack.start(
        "run", "mirror", write_inputs(tmp_path / "in.jsonl", ["a", "b"]), output=tmp_path / "out.jsonl"
    )
    job.wait_for(lambda: "waiting for a worker" in job.log)
    stack.worker(task=MIRROR, env={"MIRROR_VERSION": "2"})
    assert job.wait() == 0, job.log
    assert sorted(computed(stack)) == ["a", "b"]
