"""A file job from end to end: check, resume, run the rows, publish."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, aclosing, closing
from copy import deepcopy
from dataclasses import asdict
from functools import partial
from itertools import islice
from pathlib import Path

from busload.errors import Conflict, InvalidRequest, JobError, UnknownModel
from busload.producers.jobs.chunks import Chunker, ChunkSize, ModelCounter, chunk_columns
from busload.producers.jobs.columns import output_columns
from busload.producers.jobs.destination import Destination, OutputMeta, beside, files_of
from busload.producers.jobs.entries import EntryMaker
from busload.producers.jobs.formats import ERRORS, load, output_format_of
from busload.producers.jobs.journal import (
    USUAL_ITEMS_IN_FLIGHT,
    ChunkPlace,
    JobIdentity,
    Journal,
    JournalEntry,
    Segment,
)
from busload.producers.jobs.probe import Prober
from busload.producers.jobs.progress import JobProgress
from busload.producers.jobs.readers.inputs import open_input
from busload.producers.jobs.readers.rows import InputRow
from busload.producers.jobs.reuse import EarlierOutput, reuse_file
from busload.producers.jobs.sender import BulkSender
from busload.producers.jobs.spec import JobSpec, JobSummary
from busload.producers.jobs.work.base import Work
from busload.producers.jobs.writers.base import Writer
from busload.store.connection.address import Address
from busload.wire.models import ModelInfo

# A short input goes in small requests, so that it still spreads over every worker.
_MIN_REQUESTS = 256
_MIN_ROWS_IN_REQUEST = 8
_MAX_REQUEST_CHARS = 2**19


class FileJob:
    """One run of a job. Making it checks all that needs no Redis; `cleanup` holds its lock and files."""

    def __init__(self, spec: JobSpec, progress: JobProgress, cleanup: ExitStack) -> None:
        self._spec = spec
        self._work = spec.work
        self._progress = progress
        self._cleanup = cleanup
        self._began = time.monotonic()
        output_format = output_format_of(spec.output, vectors=spec.work.gives_vectors)
        self._writer_type: type[Writer] = load(output_format, "writer")
        if spec.max_in_flight is not None and spec.max_in_flight < 1:
            raise JobError("--max-in-flight must be 1 or more")
        self._chunk_size = ChunkSize.of(spec.chunk_tokens, spec.chunk_overlap)
        self._chunker: Chunker | None = None
        if self._chunk_size:
            self._work.options["truncate"] = False  # so that a miscounted chunk fails, and is never cut
        self._destination = cleanup.enter_context(Destination(spec.output, overwrite=spec.overwrite))
        self._destination.check_apart_from([Path(spec.input)])
        if spec.restart:
            self._destination.check_free()
            self._destination.clear()
        self._journal = cleanup.enter_context(closing(Journal(self._destination.folder)))
        self._resumed = self._journal.counts["rows"]
        if self._journal.checkpoint.has_old_rules and self._work.kind != "generate":
            self._work.options.setdefault("truncate", True)
        self._earlier = None
        if not self._journal.checkpoint.finished:
            self._destination.check_free()
            self._earlier = EarlierOutput(spec.reuse, spec.work) if spec.reuse else None
        self._open_input()
        parsed = self._input.parsed
        carried = chunk_columns(parsed) if self._chunk_size else parsed.columns
        self._columns = output_columns(carried, [*spec.work.columns, *self._writer_type.own_columns])
        identity = JobIdentity(
            files_sha256=self._input.names_digest,
            input_sha256=self._input.digest,
            input_layout=parsed.layout,
            template=spec.template,
            keep=[column.name for column in parsed.columns],
            chunks=asdict(self._chunk_size) if self._chunk_size else None,
            kind=self._work.kind,
            options=self._work.options,
            chat=self._journal.checkpoint.identity.chat,  # not known until the model has been asked
        )
        self._identify(identity)

    async def run(self, address: Address) -> JobSummary:
        if not self._journal.checkpoint.finished:
            untried = deepcopy(self._work)  # `begin` fits it to one version
            async with aclosing(BulkSender(address, self._spec.tenant, self._progress.note)) as sender:
                while not await self._run_on(sender, model := await self._pin(sender)):
                    self._start_over(deepcopy(untried))
            self._finish(model)
        self._destination.publish()
        return self._summary()

    async def _run_on(self, sender: BulkSender, model: ModelInfo) -> bool:
        """False if another version became current before any row was done."""

        async def work() -> None:
            await self._work.begin(sender, model)
            chat = self._work.options.get("chat")
            self._identify(self._journal.checkpoint.identity.model_copy(update={"chat": chat}))
            if self._chunk_size:
                self._chunker = await self._make_chunker(self._chunk_size, sender, model)
            await self._run_rows_on_same_weights(sender, model)

        def on_trial() -> list[ModelInfo]:
            return [] if self._resumed or self._journal.has_answers else [model]

        return await sender.until_replaced(work(), on_trial, model) is None

    def _start_over(self, work: Work) -> None:
        identity = self._journal.checkpoint.identity
        self._journal.close()
        self._destination.clear()
        self._journal = self._cleanup.enter_context(closing(Journal(self._destination.folder)))
        self._identify(identity)
        self._input.rewind()
        self._work = work
        self._earlier = EarlierOutput(self._spec.reuse, work) if self._spec.reuse else None

    def _open_input(self) -> None:
        spec = self._spec
        is_own = files_of(spec.output, spec.reuse)
        self._input = open_input(spec.input, spec, self._destination.folder, self._cleanup, is_own)
        self._destination.check_apart_from(self._input.members())
        for note in self._input.parsed.notes:
            self._progress.note(note)

    async def _make_chunker(self, size: ChunkSize, sender: BulkSender, model: ModelInfo) -> Chunker:
        try:
            tokenizer = await sender.tokenizer(model)
            counter = ModelCounter(tokenizer, tokenizer.prompt(self._work.options.get("prompt_name")))
            return Chunker(size, model, counter, by_headings=not self._journal.checkpoint.has_old_rules)
        except InvalidRequest as error:
            raise JobError(f"cannot make chunks: {error}", code=error.code) from None

    def _identify(self, identity: JobIdentity) -> None:
        """Record what this job is, or refuse to resume if it differs from the one that was stopped."""
        checkpoint = self._journal.checkpoint
        if self._resumed and (difference := identity.difference_from(checkpoint.identity)):
            raise self._refusal(f"{difference} has changed")
        checkpoint.identity = identity

    async def _pin(self, sender: BulkSender) -> ModelInfo:
        """The version that the job stays on: the one that will answer, or the one that it began with."""
        checkpoint, asked = self._journal.checkpoint, self._spec.model
        if self._resumed:
            model = await self._earlier_version(sender)
        else:
            may_need_no_worker = self._earlier or self._input.is_empty()
            model = await sender.version_to_pin(self._work.kind, asked, wakes=not may_need_no_worker)
        checkpoint.fingerprints = {model.name: model.fingerprint or ""}
        checkpoint.aliases = {asked: model.name} if asked and asked != model.name else {}
        return model

    async def _earlier_version(self, sender: BulkSender) -> ModelInfo:
        checkpoint, asked = self._journal.checkpoint, self._spec.model
        model = await sender.model(self._work.kind, asked)
        own_name = checkpoint.aliases.get(asked or "", model.name)  # an alias may have moved since
        for name, before in checkpoint.fingerprints.items():
            if before != model.fingerprint:
                try:
                    model = await sender.model(model.kind, own_name, before)
                except (Conflict, UnknownModel):
                    change = f"from {name!r} at {before} to {model.name!r} at {model.fingerprint}"
                    raise self._refusal(f"the model's fingerprint has changed, {change},") from None
        return model

    def _refusal(self, change: str) -> JobError:
        is_old = self._journal.checkpoint.has_old_rules
        by = " by an earlier busload, which may have read the input otherwise" if is_old else ""
        return JobError(
            f"{change} since the first {self._resumed:,} rows of {self._spec.output} were done{by}; "
            "put it back to go on, or pass --restart to begin again"
        )

    async def _run_rows_on_same_weights(self, sender: BulkSender, model: ModelInfo) -> None:
        checkpoint, prober = self._journal.checkpoint, Prober(sender, model, self._work)
        changed = f"the model behind {model.name!r} has changed on its server"
        if self._resumed and not await prober.still_gives(checkpoint.probe):
            raise self._refusal(changed)
        if not self._resumed and not self._input.is_empty():
            checkpoint.probe = await prober.first_probe()
        await self._run_rows(model, prober)
        if await prober.still_gives(checkpoint.probe):
            return
        if self._work.gives_vectors:  # no row says which weights made it; but answers are too dear to drop
            self._destination.clear()
        raise JobError(f"{changed} while the job ran; run the job again")

    async def _run_rows(self, model: ModelInfo, prober: Prober) -> None:
        journal = self._journal
        self._writer = self._writer_type(self._columns, self._work.width)
        if self._resumed:
            self._progress.note(f"resuming after row {self._resumed:,}")
        journal.open(*self._writer.files, ERRORS, reuse_file(self._work))
        if not any(journal.checkpoint.sizes.values()):
            journal.append(JournalEntry(self._writer.opening(), Counter(), 0))
        if self._earlier:
            await self._index_if_alike(self._earlier, model, prober)
        in_flight = self._spec.max_in_flight or USUAL_ITEMS_IN_FLIGHT[self._work.kind]
        segments = self._segments(await self._rows_left(), in_flight)
        is_slow = bool(self._chunker or self._input.names_digest)  # to tokenise, or to open a large shard
        await journal.run(segments, in_flight, self._show_progress, slow=is_slow)

    async def _rows_left(self) -> Iterator[InputRow]:
        """The rows that no earlier run did. Of the texts that were split, only the last is split again."""
        parsed = self._input.parsed
        if not self._chunker:
            await self._skip(parsed.rows, self._resumed)
            return parsed.rows
        place = self._journal.checkpoint.place or ChunkPlace()
        await self._skip(parsed.rows, place.row)
        chunks = self._chunker.split(parsed, place.row)
        await self._skip(chunks, place.chunks)
        if self._chunker.place != place:
            raise self._refusal("the tokenizer, or the way that busload cuts a text, has changed")
        return chunks

    async def _skip(self, rows: Iterator[InputRow], count: int) -> None:
        for number, row in enumerate(islice(rows, count)):
            self._journal.line = self._input.lines_before + row.line
            if number % 256 == 0:
                await asyncio.sleep(0)  # for Ctrl-C

    async def _index_if_alike(self, old: EarlierOutput, model: ModelInfo, prober: Prober) -> None:
        probe = old.meta.probe
        are_probed_alike = bool(probe) == bool(self._journal.checkpoint.probe)
        if not (old.is_alike(model.fingerprint) and are_probed_alike and await prober.still_gives(probe)):
            self._progress.note(f"reusing nothing: {old.path} has another fingerprint, probe or options")
            return
        self._progress.note(f"indexing {old.path}")
        await old.index(self._destination.folder, self._cleanup)

    def _show_progress(self) -> None:
        self._progress.update(self._journal.counts, min(1, self._journal.line / max(1, self._input.length)))

    def _segments(self, left: Iterator[InputRow], in_flight: int) -> Iterator[Segment]:
        entries = EntryMaker(self._spec.input, self._work, self._writer, self._earlier)
        spread = max(_MIN_ROWS_IN_REQUEST, self._input.length // _MIN_REQUESTS)
        most = max(1, min(spread, self._work.max_rows_in_request, in_flight // 32))
        while True:
            rows = []
            chars = 0
            for row in islice(left, most):
                rows.append(row)
                chars += len(row.text) + row.kept_size
                if chars >= _MAX_REQUEST_CHARS:
                    break
            if not rows:
                return
            size = 2 * chars + 6 * len(rows) * (self._work.width or 0)
            line = self._input.lines_before + rows[-1].line
            place = self._chunker.place if self._chunker else None
            yield Segment(len(rows), size, partial(entries.make, rows, line, place))

    def _finish(self, model: ModelInfo) -> None:
        if self._input.has_changed():
            self._destination.clear()
            raise JobError(f"{self._spec.input} changed while the job read it; run the job again")
        meta = OutputMeta(
            kind=self._work.kind,
            model=model.name,
            fingerprint=model.fingerprint or "",
            probe=self._journal.checkpoint.probe,
            dimensions=self._work.width,
            options=self._work.options,
            template=self._spec.template,
            chunks=self._journal.checkpoint.identity.chunks,
            input_sha256=self._input.digest,
            **{name: self._journal.counts[name] for name in ("rows", "failed", "truncated", "reused")},
        )
        self._writer.finish(self._destination.folder, meta.rows, meta.model_dump_json().encode())
        self._destination.seal(meta)
        self._journal.commit(finished=True)

    def _summary(self) -> JobSummary:
        meta = OutputMeta.read(self._spec.output)
        return JobSummary(
            output=self._spec.output,
            errors=beside(self._spec.output, ERRORS) if meta.failed else None,
            resumed=self._resumed,
            seconds=time.monotonic() - self._began,
            **meta.model_dump(include={"model", "fingerprint", "rows", "failed", "truncated", "reused"}),
        )
