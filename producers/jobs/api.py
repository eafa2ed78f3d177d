"""File jobs as Python calls."""

import asyncio
import errno
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from pathlib import Path
from typing import Any, TypedDict, Unpack

from busload.errors import JobError
from busload.producers.jobs.file_job import FileJob, JobSummary
from busload.producers.jobs.options import AnyPath, JobSpec, Schema, answer_form
from busload.producers.jobs.progress import JobProgress
from busload.producers.jobs.work.base import Work
from busload.producers.jobs.work.classify import ClassifyWork
from busload.producers.jobs.work.embed import EmbedWork
from busload.producers.jobs.work.generate import GenerateWork
from busload.producers.jobs.work.task import TaskWork
from busload.store.connection.address import Address


class FileOptions(TypedDict, total=False):
    """What every kind of job takes. All but the last two are the flags of the same names."""

    column: str | None
    id_column: str | None
    template: AnyPath | None
    keep: str | Sequence[str] | None
    input_format: str | None
    encoding: str | None
    delimiter: str | None
    header_line: int | None
    quotes: bool | None
    reuse: AnyPath | None
    overwrite: bool
    restart: bool
    max_in_flight: int | None
    tenant: str | None
    url: str | None  # of Redis
    progress: bool


class JobOptions(FileOptions, total=False):
    model: str | None


class GenerateOptions(JobOptions, total=False):
    chat: bool | None
    system: str | None
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None


def embed_file(
    input: AnyPath,
    output: AnyPath,
    *,
    dimensions: int | None = None,
    prompt_name: str | None = None,
    truncate: bool | None = None,
    chunk_tokens: int | None = None,
    chunk_overlap: int | None = None,
    **options: Unpack[JobOptions],
) -> JobSummary:
    """Embed every row of a file, a folder or a glob, or go on where the same call stopped.

    A bad row raises nothing: see the summary's `failed` and `errors`. `JobError` stops the whole job.
    """
    work = EmbedWork({"dimensions": dimensions, "prompt_name": prompt_name, "truncate": truncate})
    return run(input, output, work, chunk_tokens=chunk_tokens, chunk_overlap=chunk_overlap, **options)


def generate_file(
    input: AnyPath,
    output: AnyPath,
    *,
    choices: str | Sequence[str] | None = None,
    schema: Schema | None = None,
    **options: Unpack[GenerateOptions],
) -> JobSummary:
    """Answer every row of a file, as `embed_file` embeds them.

    A row is a user's message if the model has a chat template, and else a plain prompt; `chat` forces either.
    `choices` makes each answer a label. `schema`, a file, a dictionary or a pydantic model, makes it columns.
    """
    given: dict[str, Any] = dict(options)
    own = [name for name in GenerateOptions.__annotations__ if name not in JobOptions.__annotations__]
    work = GenerateWork({name: given.pop(name, None) for name in own}, answer_form(choices, schema))
    return run(input, output, work, **given)


def classify_file(
    input: AnyPath,
    output: AnyPath,
    *,
    top_n: int | None = None,
    truncate: bool | None = None,
    **options: Unpack[JobOptions],
) -> JobSummary:
    """Run a classifier over every row of a file, as `embed_file` embeds them."""
    return run(input, output, ClassifyWork({"top_n": top_n, "truncate": truncate}), **options)


def run_file(
    task: str,
    input: AnyPath,
    output: AnyPath,
    *,
    columns: str | Sequence[str] | None = None,
    whole_row: bool = False,
    **options: Unpack[FileOptions],
) -> JobSummary:
    """Run a batched task over every row of a file, as `embed_file` embeds them.

    Its input is one `column`, of any type; or a dictionary, of some `columns` or of the `whole_row`.
    """
    return run(input, output, TaskWork({}), model=task, columns=columns, whole_row=whole_row, **options)


def run(
    input: AnyPath,
    output: AnyPath,
    work: Work,
    *,
    url: str | None = None,
    stack: AbstractContextManager[str | None] | None = None,
    progress: bool = False,
    **options: Any,
) -> JobSummary:
    """Run a job. A `stack` gives the URL in place of `url`; it may be slow, so the job is checked first."""
    spec = JobSpec(os.fspath(input), Path(output), work, **options)
    try:
        with closing(JobProgress(shown=progress)) as display, ExitStack() as cleanup:
            job = FileJob(spec, display, cleanup)
            with stack or nullcontext(url) as redis_url:
                return _run_in_thread(job, Address.parse(redis_url))
    except ConnectionError:
        raise
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = f"{'make room' if is_full else 'put that right'}, and the same command goes on"
        cause = f"{error.strerror or error}" + (f" ({error.filename})" if error.filename else "")
        raise JobError(f"cannot write {spec.output}: {cause}; {advice}") from None


def _run_in_thread(job: FileJob, address: Address) -> JobSummary:
    """Run a job on a loop of its own, since the caller may be in one, as in a notebook. Ctrl-C cancels it."""
    started: Future[asyncio.Task[JobSummary]] = Future()

    async def main() -> JobSummary:
        task = asyncio.create_task(job.run(address))
        started.set_result(task)
        return await task

    with ThreadPoolExecutor(1, "busload-job") as thread:
        outcome = thread.submit(lambda: asyncio.run(main()))
        try:
            return outcome.result()
        finally:
            task = started.result()
            with suppress(RuntimeError):  # the loop has closed, so the work is over
                task.get_loop().call_soon_threadsafe(task.cancel)
