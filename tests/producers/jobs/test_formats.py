"""The table of file formats."""

import sys

import pytest

from busload import JobError, embed_file, generate_file
from busload.producers.jobs.columns import EMBEDDING, ID
from busload.producers.jobs.readers.rows import InputRow
from busload.producers.jobs.writers.base import OutputRow
from busload.producers.jobs.writers.parquet import ParquetWriter


@pytest.mark.parametrize(("input", "output"), [("in.parquet", "out.jsonl"), ("in.txt", "out.parquet")])
def test_parquet_without_pyarrow_is_refused_before_any_work(tmp_path, monkeypatch, input, output):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for folder in "readers", "writers":
        monkeypatch.delitem(sys.modules, f"busload.producers.jobs.{folder}.parquet", raising=False)
    (tmp_path / input).write_text("a\n")
    with pytest.raises(JobError, match=r"Parquet needs pyarrow; install busload's \[parquet\] extra"):
        embed_file(tmp_path / input, tmp_path / output, url="redis://127.0.0.1:1/0")


def test_a_wrong_suffix_is_refused_with_the_right_ones(tmp_path):
    with pytest.raises(JobError, match=r"ends in \.jsonl, \.parquet or \.npy, which"):
        embed_file(tmp_path / "in.txt", tmp_path / "out.json", url="redis://127.0.0.1:1/0")
    with pytest.raises(JobError, match=r"\.npy holds vectors; write answers to \.jsonl, \.parquet or \.csv$"):
        generate_file(tmp_path / "in.txt", tmp_path / "out.npy", url="redis://127.0.0.1:1/0")


def test_a_parquet_output_is_not_made_from_too_few_vectors(tmp_path):
    writer = ParquetWriter([ID, EMBEDDING], 2)
    rows = [OutputRow(InputRow(line, line, "a text"), vector) for line, vector in enumerate([bytes(8), None])]
    for name, content in writer.additions(rows).items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(JobError, match="has lost rows"):
        writer.finish(tmp_path, len(rows), b"{}")
