"""A file job from end to end: check, resume, run the rows, publish."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, aclosing, closing
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from busload.errors import Conflict, InvalidRequest, JobError, UnknownModel
from busload.producers.jobs.chunks import Chunker, chunk_columns
from busload.producers.jobs.columns import output_columns
from busload.producers.jobs.destination import Destination, OutputMeta, beside, files_of
from busload.producers.jobs.formats import ERRORS, writer_for
from busload.producers.jobs.journal import (
    USUAL_ITEMS_IN_FLIGHT,
    ChunkPlace,
    JobIdentity,
    Journal,
    JournalEntry,
)
from busload.producers.jobs.options import JobSpec
from busload.producers.jobs.probe import first_probe, still_gives
from busload.producers.jobs.progress import JobProgress
from busload.producers.jobs.readers.inputs import Input
from busload.producers.jobs.readers.listing import list_files
from busload.producers.jobs.readers.rows import InputRow
from busload.producers.jobs.reuse import EarlierOutput, reuse_file
from busload.producers.jobs.segments import SegmentMaker
from busload.producers.jobs.sender import BulkSender
from busload.store.connection.address import Address
from busload.wire.models import ModelInfo

log = logging.getLogger(__name__)

_COUNTS = ("rows", "failed", "truncated", "reused")


@dataclass(frozen=True)
class JobSummary:
    """What a finished job did. The counts cover the whole job, earlier runs included."""

    output: Path
    errors: Path | None  # the file that lists the failed rows, if any did fail
    model: str
    fingerprint: str
    rows: int
    failed: int
    truncated: int  # texts that were cut to the model's limit, or answers that ran into `max_tokens`
    reused: int
    resumed: int  # the rows that earlier runs had done
    seconds: float  # of this run


class FileJob:
    """One run of a job. Making it checks all that needs no Redis; `cleanup` holds its lock and files."""

    def __init__(self, spec: JobSpec, progress: JobProgress, cleanup: ExitStack) -> None:
        self._spec, self._progress, self._cleanup = spec, progress, cleanup
        self._began = time.monotonic()
        self._writer_type = writer_for(spec.output, spec.work.writers)
        self._destination = destination = cleanup.enter_context(Destination(spec.output, spec.overwrite))
        listing = list_files(spec.input, spec.input_format, files_of(spec.output, spec.reuse))
        destination.check_apart_from(map(listing.path_of, listing.names))
        if spec.restart:
            destination.check_free()
            destination.clear()
        self._journal = cleanup.enter_context(closing(Journal(destination.folder)))
        self._resumed = self._journal.counts["rows"]
        checkpoint = self._journal.checkpoint
        if spec.chunks:
            spec.work.options["truncate"] = False  # so that a miscounted chunk fails, and is never cut
        elif checkpoint.has_old_rules and spec.work.kind != "generate":
            spec.work.options.setdefault("truncate", True)
        self._earlier = None
        if not checkpoint.finished:
            destination.check_free()
            self._earlier = EarlierOutput(Path(spec.reuse), spec.work) if spec.reuse else None

        self._input = Input(listing, spec, destination.folder, cleanup)
        for note in self._input.notes:
            progress.note(note)
        carried = chunk_columns(self._input) if spec.chunks else self._input.kept
        self._columns = output_columns(carried, [*spec.work.columns, *self._writer_type.own_columns])
        self._identify(chat=checkpoint.identity.chat)  # which is not known until the model has been asked

    async def run(self, address: Address) -> JobSummary:
        if not self._journal.checkpoint.finished:
            async with aclosing(BulkSender(address, self._spec.tenant, self._progress.note)) as sender:
                model = await self._pin(sender)
                while await self._run_until_replaced(sender, model):
                    self._journal.close()
                    self._destination.clear()
                    self._journal = self._cleanup.enter_context(closing(Journal(self._destination.folder)))
                    model = await self._pin(sender)
            self._finish(model)
        self._destination.publish()
        return self._summary()

    async def _pin(self, sender: BulkSender) -> ModelInfo:
        """The version that the job stays on: the one that will answer, or the one that it began with."""
        checkpoint, kind, asked = self._journal.checkpoint, self._spec.work.kind, self._spec.model
        if self._resumed:
            model = await sender.model(kind, asked)
            ((name, fingerprint),) = checkpoint.fingerprints.items()
            own_name = checkpoint.aliases.get(asked or "", model.name)  # an alias may have moved since
            try:
                if fingerprint != model.fingerprint:
                    model = await sender.model(kind, own_name, fingerprint)
            except (Conflict, UnknownModel):
                change = f"from {name!r} at {fingerprint} to {model.name!r} at {model.fingerprint}"
                raise self._refusal(f"the model's fingerprint has changed, {change},") from None
            if self._is_another_task(model, name):
                raise self._refusal(f"the task has changed, from {name!r} to {model.name!r},")
        else:
            may_need_no_worker = self._earlier or self._input.is_empty
            # A task may have side effects, so it is never woken with a made-up input. Its rows will do.
            wakes = kind != "task" and not may_need_no_worker
            model = await sender.version_to_pin(kind, asked, wakes=wakes)
        checkpoint.fingerprints = {model.name: model.fingerprint or ""}
        checkpoint.aliases = {asked: model.name} if asked and asked != model.name else {}
        return model

    @staticmethod
    def _is_another_task(model: ModelInfo, earlier_name: str) -> bool:
        """A fingerprint cannot tell: it is the same for any two functions of one name and `version`."""
        return model.kind == "task" and model.name != earlier_name

    async def _run_until_replaced(self, sender: BulkSender, model: ModelInfo) -> ModelInfo | None:
        """Until a row is answered, the job starts over if another version becomes current."""

        def on_trial() -> list[ModelInfo]:
            return [] if self._resumed or self._journal.has_answers else [model]

        return await sender.until_replaced(self._run_on(sender, model), on_trial, model)

    async def _run_on(self, sender: BulkSender, model: ModelInfo) -> None:
        checkpoint = self._journal.checkpoint
        self._work = work = deepcopy(self._spec.work)  # `begin` fits it to one version
        await work.begin(sender, model)
        self._identify(chat=work.options.get("chat"))
        chunker = await self._chunker(sender, model)
        changed = f"the model behind {model.name!r} has changed on its server"
        if self._resumed:
            if not await still_gives(work, checkpoint.probe):
                raise self._refusal(changed)
            self._progress.note(f"resuming after row {self._resumed:,}")
        elif model.remote and not self._input.is_empty:
            checkpoint.probe = await first_probe(work)
        await self._run_rows(model, chunker, await self._reusable_output(model))
        if not await still_gives(work, checkpoint.probe):
            if work.gives_vectors:  # no row says which weights made it; but answers are too dear to drop
                self._destination.clear()
            raise JobError(f"{changed} while the job ran; run the job again")

    async def _chunker(self, sender: BulkSender, model: ModelInfo) -> Chunker | None:
        if not self._spec.chunks:
            return None
        by_headings = not self._journal.checkpoint.has_old_rules
        try:
            return Chunker(self._spec, model, await sender.tokenizer(model), by_headings)
        except InvalidRequest as error:
            raise JobError(f"cannot make chunks: {error}", code=error.code) from None

    async def _reusable_output(self, model: ModelInfo) -> EarlierOutput | None:
        """That of `--reuse`, indexed, if the same weights and options made it."""
        if not (earlier := self._earlier):
            return None
        meta, work = earlier.meta, self._work
        if self._is_another_task(model, meta.model):
            self._progress.note(f"reusing nothing: {earlier.path} is from the task {meta.model!r}")
            return None
        theirs = meta.fingerprint, meta.dimensions, bool(meta.probe)
        is_alike = theirs == (model.fingerprint, work.width, bool(self._journal.checkpoint.probe))
        if not (is_alike and work.reusable(meta.options) and await still_gives(work, meta.probe)):
            self._progress.note(f"reusing nothing: {earlier.path} has another fingerprint, probe or options")
            return None
        self._progress.note(f"indexing {earlier.path}")
        await earlier.index(work.reusable(meta.options), self._destination.folder, self._cleanup)
        return earlier

    async def _run_rows(
        self, model: ModelInfo, chunker: Chunker | None, earlier: EarlierOutput | None
    ) -> None:
        journal = self._journal
        self._writer = writer = self._writer_type(self._columns, self._work.width)
        journal.open(*writer.files, ERRORS, reuse_file(self._work))
        if journal.checkpoint.sizes.total():
            writer.resume(journal.folder)
        else:
            journal.append(JournalEntry(writer.opening(), Counter(), 0))
        two_batches = 2 * (model.max_batch_size or 0)
        in_flight = self._spec.max_in_flight or max(USUAL_ITEMS_IN_FLIGHT[self._work.kind], two_batches)
        maker = SegmentMaker(self._input, self._work, writer, chunker, earlier)
        segments = maker.segments(await self._rows_left(chunker), in_flight)

        def show_progress() -> None:
            self._progress.update(journal.counts, min(1, journal.line / self._input.length))

        is_slow = bool(chunker or self._input.listing.root)  # to tokenise, or to open a large shard
        await journal.run(segments, in_flight, show_progress, slow=is_slow)

    async def _rows_left(self, chunker: Chunker | None) -> Iterator[InputRow]:
        """The rows that no earlier run did. Of the texts that were split, only the last is split again."""
        rows = self._input.rows()
        if not chunker:
            return await self._skip(rows, self._resumed)
        place = self._journal.checkpoint.place or ChunkPlace()
        chunks = chunker.split(await self._skip(rows, place.row), place.row, self._input.kept_text)
        await self._skip(chunks, place.chunks)
        if chunker.place != place:
            raise self._refusal("the tokenizer, or the way that busload cuts a text, has changed")
        return chunks

    async def _skip(self, rows: Iterator[InputRow], count: int) -> Iterator[InputRow]:
        for number, row in enumerate(islice(rows, count)):
            self._journal.line = self._input.lines_before + row.line
            if number % 256 == 0:
                await asyncio.sleep(0)  # for Ctrl-C
        return rows

    def _identify(self, chat: bool | None) -> None:
        """Record what this job is, or refuse to resume if it differs from the one that was stopped."""
        spec, checkpoint = self._spec, self._journal.checkpoint
        identity = JobIdentity(
            files_sha256=self._input.listing.digest,
            input_sha256=self._input.digest,
            chunks=spec.chunks,
            template=spec.template,
            keep=[column.name for column in self._input.kept],
            input_layout=self._input.layout,
            kind=spec.work.kind,
            options=spec.work.options,
            chat=chat,
        )
        for name, field in JobIdentity.model_fields.items():
            if self._resumed and getattr(identity, name) != getattr(checkpoint.identity, name):
                raise self._refusal(f"{field.title} has changed")
        checkpoint.identity = identity

    def _refusal(self, change: str) -> JobError:
        is_old = self._journal.checkpoint.has_old_rules
        by = " by an earlier busload, which may have read the input otherwise" if is_old else ""
        return JobError(
            f"{change} since the first {self._resumed:,} rows of {self._spec.output} were done{by}; "
            "put it back to go on, or pass --restart to begin again"
        )

    def _finish(self, model: ModelInfo) -> None:
        if self._input.has_changed:
            self._destination.clear()
            raise JobError(f"{self._spec.input} changed while the job read it; run the job again")
        checkpoint = self._journal.checkpoint
        meta = OutputMeta(
            **checkpoint.identity.model_dump(include={"kind", "template", "chunks", "input_sha256"}),
            **{name: checkpoint.counts[name] for name in _COUNTS},
            model=model.name,
            fingerprint=model.fingerprint or "",
            probe=checkpoint.probe,
            dimensions=self._work.width,
            options=self._work.options,
        )
        self._writer.finish(self._destination.folder, meta.rows, meta.model_dump_json().encode())
        self._destination.seal(meta)
        checkpoint.finished = True
        self._journal.commit()

    def _summary(self) -> JobSummary:
        meta = OutputMeta.read(self._spec.output)
        if meta.truncated and self._spec.work.gives_vectors:
            cut = f"{meta.truncated:,} of {meta.rows:,} texts"
            log.warning("the model's limit cut %s short; to embed all of each, pass --chunk-tokens", cut)
        return JobSummary(
            **meta.model_dump(include={"model", "fingerprint", *_COUNTS}),
            output=self._spec.output,
            errors=beside(self._spec.output, ERRORS) if meta.failed else None,
            resumed=self._resumed,
            seconds=time.monotonic() - self._began,
        )
