"""The file formats. A reader or a writer is imported when a job needs it, as its library may be missing."""

import pkgutil
from pathlib import Path
from typing import Any

from busload.errors import JobError, install_hint

# By --input-format.
READERS = {
    "text": "readers.text:read_lines",
    "document": "readers.text:read_document",
    "jsonl": "readers.json_rows:read_json",
    "csv": "readers.table:read_table",
    "tsv": "readers.table:read_table",
    "parquet": "readers.parquet:read_parquet",
}
FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    ".csv": "csv",
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    ".parquet": "parquet",
}
# By the output's suffix.
_WRITERS = {".jsonl": "writers.base:JsonlWriter", ".parquet": "writers.parquet:ParquetWriter"}
VECTOR_WRITERS = _WRITERS | {".npy": "writers.npy:NpyWriter"}
ANSWER_WRITERS = _WRITERS | {".csv": "writers.table:CsvWriter"}
TASK_WRITERS = ANSWER_WRITERS | {".npy": "writers.arrays:ArraysWriter"}

# What a job leaves beside its output, each as OUTPUT.NAME.
META = "meta.json"
HASHES = "hashes"
ANSWERS = "answers"
ERRORS = "errors.jsonl"
IDS = "ids.jsonl"
SIDE_FILES = (META, HASHES, ANSWERS, ERRORS, IDS)
PARTIAL = "partial"  # a folder, while the job is unfinished


def suffix_of(path: str) -> str:
    """The suffix that tells an input's format, in lower case and without ".gz"."""
    return Path(path.lower().removesuffix(".gz")).suffix


def load(name: str) -> Any:
    """The reader or writer that a table above names."""
    try:
        return pkgutil.resolve_name(f"{__package__}.{name}")
    except ImportError:
        if "parquet" not in name:
            raise
        raise JobError(f"Parquet needs pyarrow; {install_hint('parquet')}") from None


def writer_for(output: Path, writers: dict[str, str]) -> Any:
    """The one of these that an output's suffix picks."""
    suffix = output.suffix.lower().replace(".ndjson", ".jsonl")
    if suffix in writers:
        return load(writers[suffix])
    if suffix in VECTOR_WRITERS:
        raise JobError(f"{suffix} holds vectors; write answers to {suffixes_of(writers)}")
    raise JobError(f"{output}: this output's name ends in {suffixes_of(writers)}, which picks its format")


def suffixes_of(writers: dict[str, str]) -> str:
    *others, last = writers
    return f"{', '.join(others)} or {last}"
