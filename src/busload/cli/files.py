"""`busload embed`, `generate`, `classify` and `run`."""

import gc
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from busload.cli import RedisUrl
from busload.cli.flags import with_flags
from busload.cli.local_stack import stack_for_job
from busload.kinds.generate import GenerateBody
from busload.producers.jobs import api
from busload.producers.jobs.file_job import JobSummary
from busload.producers.jobs.formats import ANSWER_WRITERS, READERS, TASK_WRITERS, VECTOR_WRITERS, suffixes_of
from busload.producers.jobs.options import answer_form
from busload.producers.jobs.work.base import Work
from busload.producers.jobs.work.classify import ClassifyWork
from busload.producers.jobs.work.embed import EmbedWork
from busload.producers.jobs.work.generate import GenerateWork
from busload.producers.jobs.work.task import TaskWork

SOME_ROWS_FAILED = 3
INTERRUPTED = 130

Input = Annotated[
    str,
    typer.Argument(
        help="Text lines, JSON Lines, a JSON array, CSV, TSV or Parquet, gzipped or not; "
        "- is standard input. Or a folder or a quoted glob, of such files or of .txt and .md documents."
    ),
]
Truncate = Annotated[
    bool | None,
    Option(help="Cut a text that is too long, rather than fail its row. Unset, the worker's --truncate."),
]
Answers = Annotated[Path, Option("--output", "-o", help=f"A {suffixes_of(ANSWER_WRITERS)} file.")]
_FILE_FLAGS = {
    "id_column": Annotated[
        str | None, Option(help="The id's column. Unset, an id is the row's number, from 1.")
    ],
    "template": Annotated[
        str | None,
        Option(metavar="TEXT|@FILE", help="Make each text of several columns, as in '{subject}: {body}'."),
    ],
    "keep": Annotated[str | None, Option(metavar="A,B", help="Columns of the input to copy to the output.")],
    "input_format": Annotated[
        str | None, Option(metavar="|".join(READERS), help="Unset, judged by the name and the content.")
    ],
    "encoding": Annotated[
        str | None, Option(help="The input's encoding. Unset, UTF-8, or UTF-16 with a byte order mark.")
    ],
    "delimiter": Annotated[str | None, Option(help="What parts a table's cells: a character, or `tab`.")],
    "header_line": Annotated[
        int | None,
        Option(help="The line of a table's header. With 0 it has none, and its columns are 1, 2, ..."),
    ],
    "quotes": Annotated[
        bool | None,
        Option(help="Whether double quotes wrap a table's cells, or are text. Unset, they wrap in CSV."),
    ],
    "reuse": Annotated[Path | None, Option(help="Copy the results of unchanged texts from this output.")],
    "overwrite": Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")],
    "restart": Annotated[bool, Option("--restart", help="Throw away what an unfinished run has done.")],
    "max_in_flight": Annotated[
        int | None, Option(help="Rows queued at once. Unset, 8,192, or 1,024 to generate or run.")
    ],
    "tenant": Annotated[str | None, Option(help="Run as this tenant, under its share and limits.")],
    "quiet": Annotated[bool, Option("--quiet", help="Show no progress.")],
    "redis_url": RedisUrl,
}
_JOB_FLAGS = {
    "model": Annotated[str | None, Option(help="The model. Unset, the default of its kind.")],
    "column": Annotated[
        str | None, Option(help="The text's column. Unset, `text` or the only one that holds text.")
    ],
    **_FILE_FLAGS,
}


@with_flags(_JOB_FLAGS)
def embed(
    input: Input,
    output: Annotated[Path, Option("--output", "-o", help=f"A {suffixes_of(VECTOR_WRITERS)} file.")],
    dimensions: Annotated[int | None, Option(help="Keep only this many dimensions.")] = None,
    prompt_name: Annotated[
        str | None, Option(help="One of the model's own prompts, such as `query`.")
    ] = None,
    truncate: Truncate = None,
    chunk_tokens: Annotated[
        int | None, Option(help="Split each text into chunks of at most this many of the model's tokens.")
    ] = None,
    chunk_overlap: Annotated[
        int | None, Option(help="How many tokens of a chunk the next one may repeat. Unset, none.")
    ] = None,
    **flags: Any,
) -> None:
    """Embed every row of a file. Once stopped, the same command goes on. Exits with 3 if a row fails."""
    work = EmbedWork({"dimensions": dimensions, "prompt_name": prompt_name, "truncate": truncate})
    _run(input, output, work, chunk_tokens=chunk_tokens, chunk_overlap=chunk_overlap, **flags)


@with_flags(_JOB_FLAGS)
def generate(
    context: typer.Context,
    input: Input,
    output: Answers,
    choices: Annotated[
        str | None, Option(metavar="A,B", help="Answer with one of these labels, and give its probability.")
    ] = None,
    schema: Annotated[
        str | None, Option(metavar="FILE", help="Answer in this JSON schema. Its fields become columns.")
    ] = None,
    chat: Annotated[
        bool | None,
        Option(help="Send a row as a message, or as a plain prompt. Unset, by the model's template."),
    ] = None,
    system: Annotated[str | None, Option(help="A system message to put before each row.")] = None,
    max_tokens: Annotated[
        int | None, Option(help="An answer's limit. Unset, the model's context, or 1,024 with --schema.")
    ] = None,
    temperature: Annotated[
        float | None, Option(help="From 0, which is greedy, to 2. Unset, 1, or 0 with --choices or --schema.")
    ] = None,
    top_p: Annotated[float | None, Option(help="Sample from this much of the probability.")] = None,
    top_k: Annotated[int | None, Option(help="Sample from this many tokens.")] = None,
    seed: Annotated[int | None, Option(help="Make the sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End an answer at this string. May be repeated.")] = None,
    presence_penalty: Annotated[float | None, Option(help="From -2 to 2, as at OpenAI.")] = None,
    frequency_penalty: Annotated[float | None, Option(help="From -2 to 2, as at OpenAI.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="Above 1, it discourages repeats.")] = None,
    **flags: Any,
) -> None:
    """Answer every row of a file. Once stopped, the same command goes on. Exits with 3 if a row fails."""
    sampling = {name: value for name, value in context.params.items() if name in GenerateBody.model_fields}
    work = GenerateWork(sampling | {"chat": chat, "system": system}, answer_form(choices, schema))
    _run(input, output, work, **flags)


@with_flags(_JOB_FLAGS)
def classify(
    input: Input,
    output: Answers,
    top_n: Annotated[
        int | None, Option(help="Also list this many labels with their scores; 0 for all.")
    ] = None,
    truncate: Truncate = None,
    **flags: Any,
) -> None:
    """Run a classifier over a file. Once stopped, the same command goes on. Exits with 3 if a row fails."""
    _run(input, output, ClassifyWork({"top_n": top_n, "truncate": truncate}), **flags)


@with_flags(_FILE_FLAGS)
def run(
    task: Annotated[str, typer.Argument(help="The task's name; or with no stack running, MODULE:FUNCTION.")],
    input: Input,
    output: Annotated[Path, Option("--output", "-o", help=f"A {suffixes_of(TASK_WRITERS)} file.")],
    column: Annotated[
        str | None, Option(help="The input's column, of any type. Unset, `input`, `text` or the only one.")
    ] = None,
    columns: Annotated[
        str | None, Option(metavar="A,B", help="Give the task a dictionary of these columns.")
    ] = None,
    whole_row: Annotated[
        bool, Option("--whole-row", help="Give the task a dictionary of every column.")
    ] = False,
    **flags: Any,
) -> None:
    """Run a task over a file. Once stopped, the same command goes on. Exits with 3 if a row fails."""
    _run(
        input, output, TaskWork({}), model=task, column=column, columns=columns, whole_row=whole_row, **flags
    )


def _run(input: str, output: Path, work: Work, quiet: bool, **flags: Any) -> None:
    stack = stack_for_job(work.kind, flags["model"], flags.pop("redis_url"))
    gc.set_threshold(20_000)  # or the collector would scan the rows in flight again and again
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        summary = api.run(input, output, work, stack=stack, progress=not quiet, **flags)
    except KeyboardInterrupt:
        print("busload: stopped; the same command goes on from here", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    print(_describe(summary))
    if summary.failed:
        print(f"busload: {_rows(summary.failed)} failed; see {summary.errors}", file=sys.stderr)
        raise typer.Exit(SOME_ROWS_FAILED)


def _describe(summary: JobSummary) -> str:
    counts = {
        "failed": summary.failed,
        "truncated": summary.truncated,
        "reused": summary.reused,
        "from an earlier run": summary.resumed,
    }
    details = "".join(f", {count:,} {what}" for what, count in counts.items() if count)
    made_by = f"{summary.model}, fingerprint {summary.fingerprint}"
    return f"{summary.output}: {_rows(summary.rows)} in {summary.seconds:.1f} s{details} ({made_by})"


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
