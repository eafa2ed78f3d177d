"""The file formats. A reader or a writer is imported when a job needs it, as its library may be missing."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from busload.errors import JobError, install_hint


@dataclass(frozen=True)
class FileFormat:
    suffixes: list[str]  # messages name the first
    reader: str | None = None  # "module:function" in readers/
    writer: str | None = None  # "module:class" in writers/
    needs: str | None = None  # a library, which the extra of the format's name installs
    holds_vectors: bool = True
    holds_answers: bool = True
    also_reads: str | None = None  # a suffix that is right for an input alone

    def writes(self, *, vectors: bool) -> bool:
        return bool(self.writer) and (self.holds_vectors if vectors else self.holds_answers)


FORMATS = {
    "text": FileFormat([], "lines:read_text"),
    "document": FileFormat([], "document:read_document"),
    "jsonl": FileFormat([".jsonl", ".ndjson"], "lines:read_jsonl", "jsonl:JsonlWriter", also_reads=".json"),
    "csv": FileFormat([".csv"], "table:read_table", "table:CsvWriter", holds_vectors=False),
    "tsv": FileFormat([".tsv", ".tab"], "table:read_table"),
    "parquet": FileFormat([".parquet"], "parquet:read_parquet", "parquet:ParquetWriter", needs="pyarrow"),
    "npy": FileFormat([".npy"], writer="npy:NpyWriter", holds_answers=False),
}
INPUT_FORMATS = [name for name, format in FORMATS.items() if format.reader]

# What a job leaves beside its output, each as OUTPUT.NAME.
META = "meta.json"
HASHES = "hashes"
ANSWERS = "answers"
ERRORS = "errors.jsonl"
IDS = "ids.jsonl"
SIDE_FILES = (META, HASHES, ANSWERS, ERRORS, IDS)
PARTIAL = "partial"  # a folder, while the job is unfinished


def load(name: str, role: Literal["reader", "writer"]) -> Any:
    """A format's reader or writer. Raises `JobError` if its library is missing."""
    format = FORMATS[name]
    try:
        return pkgutil.resolve_name(f"{__package__}.{role}s.{getattr(format, role)}")
    except ImportError:
        if format.needs is None:
            raise
        raise JobError(f"{name.title()} needs {format.needs}; {install_hint(name)}") from None


def input_format_of(suffix: str) -> str | None:
    for name, format in FORMATS.items():
        if format.reader and suffix in (*format.suffixes, format.also_reads):
            return name
    return None


def output_format_of(output: Path, *, vectors: bool) -> str:
    """The format that an output's suffix picks, for vectors or else for answers."""
    suffix = output.suffix.lower()
    suffixes = output_suffixes(vectors=vectors)
    for name, format in FORMATS.items():
        if suffix in format.suffixes and format.writes(vectors=vectors):
            return name
        if suffix in format.suffixes and format.writer and not vectors:
            raise JobError(f"{suffix} holds vectors; write answers to {suffixes}")
    raise JobError(f"{output}: this output's name ends in {suffixes}, which picks its format")


def output_suffixes(*, vectors: bool) -> str:
    """The choices in words, as in ".jsonl or .parquet"."""
    *others, last = (format.suffixes[0] for format in FORMATS.values() if format.writes(vectors=vectors))
    return f"{', '.join(others)} or {last}"
