"""OpenAI's /v1/files and /v1/batches. The routes that are plain functions run on FastAPI's threads."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO, Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from busload.errors import ConfigurationError, Conflict, InvalidRequest
from busload.producers.gateway.batches import records
from busload.producers.gateway.batches.records import Batch, BatchEndpoint, ExpiresAfter, File, Page
from busload.producers.gateway.batches.supervisor import BatchSupervisor
from busload.producers.gateway.batches.tenant_folder import TenantFolder
from busload.producers.gateway.batches.upload import FORM, receive_file
from busload.producers.gateway.http.guard import session_of
from busload.producers.gateway.http.schemas import Metadata
from busload.store.connection.address import Address
from busload.store.tenants import Roster


class NewBatch(BaseModel):
    input_file_id: str = Field(max_length=100)
    endpoint: BatchEndpoint
    completion_window: str = Field("24h", pattern="^[1-9][0-9]{0,2}h$", description="From 1h to 999h.")
    metadata: Metadata | None = None
    output_expires_after: ExpiresAfter | None = None


class DeletedFile(BaseModel):
    id: str
    object: Literal["file"] = "file"
    deleted: bool = True


class _Download(StreamingResponse):
    media_type = "application/octet-stream"


def router(data_dir: Path, address: Address, roster: Callable[[], Roster | None]) -> APIRouter:
    """The routes of files and batches. Batches run for as long as the app does."""
    supervisor = BatchSupervisor(data_dir, address, roster)

    def data_of(request: Request) -> TenantFolder:
        return TenantFolder.of(data_dir, session_of(request).tenant)

    @asynccontextmanager
    async def running(_: Any) -> AsyncIterator[None]:
        supervisor.start()
        yield
        await asyncio.to_thread(supervisor.stop)

    disk_errors = Depends(_explain_disk_errors, scope="function")
    routes = APIRouter(tags=["Batches"], lifespan=running, dependencies=[disk_errors])
    form = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": FORM}}}}

    @routes.post("/v1/files", openapi_extra=form)
    async def create_file(request: Request) -> File:
        """Upload a batch's input, of up to 8 GiB. It is kept for 30 days, or as `expires_after` says."""
        return await receive_file(request, data_of(request).files)

    @routes.get("/v1/files")
    def list_files(
        request: Request,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
        order: Literal["asc", "desc"] = "desc",
        purpose: str | None = None,
    ) -> Page[File]:
        """The files, newest first."""
        found = data_of(request).files.records(after, newest_first=order == "desc")
        return Page[File].of((file for file in found if purpose in (None, file.purpose)), limit)

    @routes.get("/v1/files/{id}")
    def get_file(request: Request, id: str) -> File:
        """A file's description."""
        return data_of(request).files.get(id)

    @routes.get("/v1/files/{id}/content", response_class=_Download)
    def get_file_content(request: Request, id: str) -> StreamingResponse:
        """A file's bytes."""
        files = data_of(request).files
        # An upload is a stranger's bytes, which no browser may take for a page.
        headers = {"content-length": str(files.get(id).bytes), "x-content-type-options": "nosniff"}
        try:
            return _Download(_blocks((files.folder(id) / records.CONTENT).open("rb")), headers=headers)
        except FileNotFoundError:
            raise files.unknown(id) from None

    @routes.delete("/v1/files/{id}")
    def delete_file(request: Request, id: str) -> DeletedFile:
        """Delete a file. A batch that was made from it goes on."""
        files = data_of(request).files
        files.remove(files.get(id).id)
        return DeletedFile(id=id)

    @routes.post("/v1/batches")
    def create_batch(request: Request, new: NewBatch) -> Batch:
        """Run each line of an uploaded file, at bulk priority."""
        data = data_of(request)
        files, batches = data.files, data.batches
        if files.get(new.input_file_id).purpose != "batch":
            message = "that file is a batch's output; upload one as the input"
            raise InvalidRequest(message, param="input_file_id")
        now = int(time.time())
        batch = Batch(
            id=batches.new_id(),
            created_at=now,
            expires_at=now + 3600 * int(new.completion_window.removesuffix("h")),
            output_expires_after=new.output_expires_after or ExpiresAfter(),
            **new.model_dump(exclude={"output_expires_after"}),
        )
        # The batch has its own link to the input, so that the file may be deleted or expire meanwhile.
        content = files.folder(new.input_file_id) / records.CONTENT
        records.link_or_copy(content, batches.make_folder(batch.id) / records.INPUT)
        batches.put(batch)
        supervisor.wake()
        return batch

    @routes.get("/v1/batches")
    def list_batches(
        request: Request, after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
    ) -> Page[Batch]:
        """The batches, newest first."""
        batches = data_of(request).batches
        return Page[Batch].of((_shown(batches, batch) for batch in batches.records(after)), limit)

    @routes.get("/v1/batches/{id}")
    def get_batch(request: Request, id: str) -> Batch:
        """A batch's status and counts, and once it has ended, the ids of its output and error files."""
        batches = data_of(request).batches
        return _shown(batches, batches.get(id))

    @routes.post("/v1/batches/{id}/cancel")
    def cancel_batch(request: Request, id: str) -> Batch:
        """Stop a batch. What it has done is in its output file, and its other lines are in its error file."""
        batches = data_of(request).batches
        batch = _shown(batches, batches.get(id))
        if batch.ended_at and batch.status != "cancelled":
            raise Conflict(f"the batch has already ended as {batch.status}")
        if not batch.cancelling_at:
            records.cancel(batches.folder(id))
        supervisor.wake()
        return _shown(batches, batch)

    return routes


def _shown(batches: records.RecordStore[Batch], batch: Batch) -> Batch:
    if not batch.ended_at and (asked := records.cancelled_at(batches.folder(batch.id))):
        batch.status = "cancelling"
        batch.cancelling_at = asked
    return batch


async def _explain_disk_errors() -> AsyncIterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigurationError(f"the gateway cannot use its --data-dir: {error.strerror}") from None


def _blocks(content: IO[bytes]) -> Iterator[bytes]:
    with content:
        while block := content.read(2**20):
            yield block
