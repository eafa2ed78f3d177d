"""Runs one batch, or goes on with it, on the journal that file jobs use."""

import asyncio
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, aclosing, closing, contextmanager
from functools import partial
from itertools import islice

from busload.errors import BusloadError, ConfigurationError, JobError
from busload.producers.gateway.batches import records
from busload.producers.gateway.batches.lines import ERRORS, OUTPUT, BatchLine, read_lines, without_repeats
from busload.producers.gateway.batches.records import Batch, BatchError, BatchErrors, Ending, File
from busload.producers.gateway.batches.tenant_folder import TenantFolder
from busload.producers.gateway.call import Call
from busload.producers.gateway.openai.completions import ChatCall, CompleteCall
from busload.producers.gateway.openai.embeddings import EmbedCall
from busload.producers.gateway.responses.bodies import ResponseCall
from busload.producers.gateway.synchronous import Parser
from busload.producers.jobs.journal import USUAL_ITEMS_IN_FLIGHT, Journal, JournalEntry, Segment
from busload.producers.jobs.readers.file import InputFile, UnreadableInput
from busload.producers.jobs.sender import BulkSender
from busload.store.connection.address import Address
from busload.wire.models import ModelInfo

_KINDS_AND_CALLS: dict[records.BatchEndpoint, tuple[str, Parser]] = {
    "/v1/embeddings": ("embed", EmbedCall),
    "/v1/chat/completions": ("generate", ChatCall),
    "/v1/completions": ("generate", CompleteCall),
    "/v1/responses": ("generate", ResponseCall),
}
_MAX_LINES_IN_FLIGHT = 1024
_VECTOR_BYTES = 8 * 2**10  # a generous guess, since the model is not known yet
_CHECK_SECONDS = 0.2
_LISTED_ERRORS = 100
# With this many more bad lines than good, it is the wrong file, and its errors would only fill the disk.
_BAD_LINES_TOLERATED = 1000


class GatewayStopping(Exception):
    """The gateway is stopping. The batch stays as it is, for the next one to take up."""


class _EndedEarly(Exception):
    def __init__(self, ending: Ending, *errors: BatchError) -> None:
        self.ending = ending
        self.errors = BatchErrors(data=list(errors)) if errors else None


class BatchJob:
    """One run of a batch, by the holder of its lock. It blocks, so it needs a thread of its own."""

    def __init__(self, batch: Batch, data: TenantFolder, stop: threading.Event) -> None:
        self._batch = batch
        self._data = data
        self._stop = stop
        self._folder = data.batches.folder(batch.id)
        (self._folder / records.WORK).mkdir(exist_ok=True)
        self._kind, self._parse = _KINDS_AND_CALLS[batch.endpoint]
        self._checked_at = 0.0
        self._pinning = asyncio.Lock()
        self._pinned_here: dict[str, ModelInfo] = {}  # by name, the versions that this run chose
        self._answered: set[str] = set()  # the names of the models that have answered a line

    async def run(self, address: Address) -> None:
        ending: Ending = "completed"
        file = None
        with ExitStack() as cleanup:
            self._journal = cleanup.enter_context(closing(Journal(self._folder / records.WORK)))
            self._journal.open(OUTPUT, ERRORS)
            try:
                with self._failing_if_unreadable():
                    file = InputFile(str(self._folder / records.INPUT), None, cleanup, None)
                    if self._batch.status == "validating":
                        self._validate(file)
                await self._answer_all(file, address)
            except _EndedEarly as early:
                ending = early.ending
                self._batch.errors = early.errors
                if file and self._batch.status != "validating":
                    self._list_the_rest(file, ending)
        self._end(ending)

    @contextmanager
    def _failing_if_unreadable(self) -> Iterator[None]:
        try:
            yield
        except UnreadableInput as error:
            is_new = self._batch.status == "validating"
            fault = "the file must be JSON Lines in UTF-8" if is_new else "the batch cannot reopen its input"
            message = f"{fault}: {error.problem}"
            raise _EndedEarly("failed", BatchError(code="invalid_file", message=message)) from None

    def _validate(self, file: InputFile) -> None:
        total = bad = 0
        listed = []
        for line in read_lines(file, self._batch.endpoint):
            self._tick()
            total += 1
            if isinstance(line.body, BusloadError):
                bad += 1
                if bad <= _LISTED_ERRORS:
                    listed.append(BatchError(line=line.number, **line.body.as_dict()))
        if not total:
            raise _EndedEarly("failed", BatchError(code="empty_file", message="the file is empty"))
        if bad == total or bad > total - bad + _BAD_LINES_TOLERATED:
            raise _EndedEarly("failed", *listed)
        self._batch.request_counts.total = total
        self._batch.enter("in_progress")
        self._data.batches.put(self._batch)

    async def _answer_all(self, file: InputFile, address: Address) -> None:
        fingerprints = self._journal.checkpoint.fingerprints
        if not self._journal.has_answers:
            fingerprints.clear()
        try:
            async with aclosing(BulkSender(address, self._data.tenant)) as sender:
                while gone := await sender.until_replaced(self._answer_rest(file, sender), self._on_trial):
                    del fingerprints[gone.name], self._pinned_here[gone.name]
                    self._answered.discard(gone.name)
        except JobError as error:
            raise _EndedEarly("failed", BatchError(**error.as_dict())) from None

    async def _answer_rest(self, file: InputFile, sender: BulkSender) -> None:
        lines = without_repeats(read_lines(file, self._batch.endpoint), self._journal.folder / "ids.sqlite")
        with closing(lines):
            for _ in islice(lines, self._journal.counts["rows"]):
                self._tick()
            segments = (self._segment(sender, line) for line in lines)
            await self._journal.run(segments, USUAL_ITEMS_IN_FLIGHT[self._kind], self._tick)

    def _on_trial(self) -> list[ModelInfo]:
        """The versions that no line of the output depends on yet."""
        used = self._answered if self._journal.has_answers else ()
        return [version for name, version in self._pinned_here.items() if name not in used]

    def _tick(self) -> None:
        if time.monotonic() - self._checked_at < _CHECK_SECONDS:
            return
        self._checked_at = time.monotonic()
        if self._stop.is_set():
            raise GatewayStopping
        if records.cancelled_at(self._folder):
            raise _EndedEarly("cancelled")
        if time.time() > self._batch.expires_at:
            raise _EndedEarly("expired")
        self._data.check_room(0)
        # Only what is committed is shown, so that a count never goes back.
        counts = self._journal.committed_counts
        shown = self._batch.request_counts
        if counts.get("rows", 0) != shown.completed + shown.failed:
            self._batch.count(counts)
            self._data.batches.put(self._batch)

    def _segment(self, sender: BulkSender, line: BatchLine) -> Segment:
        least = USUAL_ITEMS_IN_FLIGHT[self._kind] // _MAX_LINES_IN_FLIGHT
        try:
            if isinstance(line.body, BusloadError):
                raise line.body
            call = self._parse(line.body)
        except BusloadError as error:
            return Segment(least, line.size, partial(_refuse, line, error))
        items = call.body.item_count
        size = 3 * line.size + items * _VECTOR_BYTES
        return Segment(max(least, items), size, partial(self._answer, sender, line, call))

    async def _answer(self, sender: BulkSender, line: BatchLine, call: Call) -> JournalEntry:
        try:
            name, fingerprint = await self._pinned(sender, call.model)
            if call.body.fingerprint not in (None, fingerprint):
                fingerprint = call.body.fingerprint or ""
                # So that an unknown version fails this line, and not the batch.
                await sender.model(self._kind, name, fingerprint, outlast_outage=True)
            with call.renaming_fields():
                snapshot = await sender.send(call.body.model_copy(update={"fingerprint": fingerprint}), name)
                result = call.result(snapshot)
        except (JobError, ConfigurationError):
            raise
        except BusloadError as error:
            return line.refused(error)
        self._answered.add(name)
        return line.answered(snapshot.id, call.reply(result), result["usage"])

    async def _pinned(self, sender: BulkSender, asked: str | None) -> tuple[str, str]:
        """The model's name and fingerprint, which hold for the whole batch, whichever gateways run it."""
        checkpoint = self._journal.checkpoint
        identity, fingerprints = checkpoint.identity, checkpoint.fingerprints
        # Every line passes the lock, or later ones would overtake those that waited for the first's answer.
        async with self._pinning:
            name = checkpoint.aliases.get(asked, asked) if asked else identity.default_model
            if name is None or name not in fingerprints:
                model = await sender.version_to_pin(self._kind, name, outlast_outage=True)
                name = model.name
                if name not in fingerprints:
                    fingerprints[name], self._pinned_here[name] = model.fingerprint or "", model
                if not asked:
                    identity.default_model = name
                elif asked != name:
                    checkpoint.aliases[asked] = name
        return name, fingerprints[name]

    def _list_the_rest(self, file: InputFile, ending: Ending) -> None:
        error = BusloadError(f"the batch ended as {ending} before this line was done", code=f"batch_{ending}")
        rest = islice(read_lines(file, self._batch.endpoint), self._journal.counts["rows"], None)
        for line in rest:
            if self._stop.is_set():
                raise GatewayStopping
            self._journal.append(line.not_run(error))
        self._journal.commit()

    def _end(self, ending: Ending) -> None:
        """Publish the files and the final record. The work is removed last, so a crash may repeat this."""
        batch = self._batch
        batch.count(self._journal.counts)
        batch.output_file_id = self._publish(OUTPUT, "output")
        batch.error_file_id = self._publish(ERRORS, "error")
        batch.cancelling_at = records.cancelled_at(self._folder)
        if ending == "completed":
            batch.enter("finalizing")
        batch.enter("cancelled" if batch.cancelling_at and ending == "completed" else ending)
        self._data.batches.put(batch)
        shutil.rmtree(self._journal.folder)
        (self._folder / records.INPUT).unlink(missing_ok=True)

    def _publish(self, name: str, role: str) -> str | None:
        made = self._journal.folder / name
        if not (size := made.stat().st_size):
            return None
        files = self._data.files
        file_id = files.derived_id(self._batch.id, role)  # so that a second attempt makes no second file
        records.link_or_copy(made, files.make_folder(file_id) / records.CONTENT)
        filename = f"{self._batch.id}_{role}.jsonl"
        seconds = self._batch.output_expires_after.seconds
        files.put(File.new(file_id, filename, "batch_output", size=size, keep_seconds=seconds))
        return file_id


async def _refuse(line: BatchLine, error: BusloadError) -> JournalEntry:
    return line.refused(error)
