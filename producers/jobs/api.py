"""File jobs as Python calls."""

import asyncio
import errno
import logging
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from pathlib import Path
from typing import Any, TypedDict, Unpack

from busload.errors import JobError
from busload.producers.jobs.file_job import FileJob
from busload.producers.jobs.options import Schema, answer_form, listed, template_text
from busload.producers.jobs.progress import progress_for
from busload.producers.jobs.spec import JobSpec, JobSummary
from busload.producers.jobs.work.base import Work
from busload.producers.jobs.work.classify import ClassifyWork
from busload.producers.jobs.work.embed import EmbedWork
from busload.producers.jobs.work.generate import GenerateWork
from busload.store.connection.address import Address

log = logging.getLogger(__name__)

AnyPath = str | os.PathLike[str]


class JobOptions(TypedDict, total=False):
    """What every kind of job takes. Each is the flag of the same name."""

    model: str | None
    column: str | None
    id_column: str | None
    template: AnyPath | None
    keep: str | Sequence[str] | None
    input_format: str | None
    encoding: str | None
    delimiter: str | None
    header_line: int | None
    quotes: bool | None
    overwrite: bool
    restart: bool
    max_in_flight: int | None
    tenant: str | None


def embed_file(
    input: AnyPath,
    output: AnyPath,
    *,
    dimensions: int | None = None,
    prompt_name: str | None = None,
    truncate: bool | None = None,
    chunk_tokens: int | None = None,
    chunk_overlap: int | None = None,
    reuse: AnyPath | None = None,
    url: str | None = None,
    progress: bool = False,
    **options: Unpack[JobOptions],
) -> JobSummary:
    """Embed every row of a file, a folder or a glob, or go on where the same call stopped.

    A bad row raises nothing: see the summary's `failed` and `errors`. `JobError` stops the whole job.
    """
    work = EmbedWork({"dimensions": dimensions, "prompt_name": prompt_name, "truncate": truncate})
    spec = spec_of(
        input, output, work, reuse, chunk_tokens=chunk_tokens, chunk_overlap=chunk_overlap, **options
    )
    return run(spec, nullcontext(url), progress)


def generate_file(
    input: AnyPath,
    output: AnyPath,
    *,
    choices: str | Sequence[str] | None = None,
    schema: Schema | None = None,
    chat: bool | None = None,
    system: str | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    seed: int | None = None,
    stop: str | Sequence[str] | None = None,
    presence_penalty: float | None = None,
    frequency_penalty: float | None = None,
    repetition_penalty: float | None = None,
    reuse: AnyPath | None = None,
    url: str | None = None,
    progress: bool = False,
    **options: Unpack[JobOptions],
) -> JobSummary:
    """Answer every row of a file, as `embed_file` embeds them.

    A row is a user's message if the model has a chat template, and else a plain prompt; `chat` forces either.
    `choices` makes each answer a label. `schema`, a file, a dictionary or a pydantic model, makes it columns.
    """
    asked = {
        "chat": chat,
        "system": system,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "seed": seed,
        "stop": [stop] if isinstance(stop, str) else list(stop or ()) or None,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "repetition_penalty": repetition_penalty,
    }
    work = GenerateWork(asked, answer_form(choices, schema))
    return run(spec_of(input, output, work, reuse, **options), nullcontext(url), progress)


def classify_file(
    input: AnyPath,
    output: AnyPath,
    *,
    top_n: int | None = None,
    truncate: bool | None = None,
    reuse: AnyPath | None = None,
    url: str | None = None,
    progress: bool = False,
    **options: Unpack[JobOptions],
) -> JobSummary:
    """Run a classifier over every row of a file, as `embed_file` embeds them."""
    work = ClassifyWork({"top_n": top_n, "truncate": truncate})
    return run(spec_of(input, output, work, reuse, **options), nullcontext(url), progress)


def spec_of(input: AnyPath, output: AnyPath, work: Work, reuse: AnyPath | None, **options: Any) -> JobSpec:
    """A job, from its options as the command line or a caller gave them."""
    options["template"] = template_text(options.get("template"))
    options["keep"] = listed(options.get("keep"), "--keep")
    return JobSpec(os.fspath(input), Path(output), work, None if reuse is None else Path(reuse), **options)


def run(spec: JobSpec, stack: AbstractContextManager[str | None], show_progress: bool) -> JobSummary:
    """Run a job. `stack` gives the Redis URL, which may be slow, so the job is checked first."""
    try:
        with ExitStack() as cleanup:
            progress = cleanup.enter_context(closing(progress_for(show_progress)))
            job = FileJob(spec, progress, cleanup)
            with stack as url:
                summary = _run_in_thread(job, Address.parse(url))
    except ConnectionError:
        raise
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = f"{'make room' if is_full else 'put that right'}, and the same command goes on"
        cause = f"{error.strerror or error}" + (f" ({error.filename})" if error.filename else "")
        raise JobError(f"cannot write {spec.output}: {cause}; {advice}") from None
    if summary.truncated and spec.work.gives_vectors:
        cut = f"{summary.truncated:,} of {summary.rows:,} texts"
        log.warning("the model's limit cut %s short; to embed all of each, pass --chunk-tokens", cut)
    return summary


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
