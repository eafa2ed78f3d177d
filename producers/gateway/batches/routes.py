"""OpenAI's /v1/files and /v1/batches. The routes that are plain functions run on FastAPI's threads."""

import time
from collections.abc import AsyncIterator, Iterator
from typing import IO, Annotated, Literal

from fastapi import Depends, Query
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from busload.errors import ConfigurationError, Conflict, InvalidRequest
from busload.producers.gateway.batches import records
from busload.producers.gateway.batches.records import Batch, BatchEndpoint, ExpiresAfter, File, Page
from busload.producers.gateway.batches.tenant_folder import TenantFolder
from busload.producers.gateway.batches.upload import DISK_TURNS, FORM, MAX_UPLOAD_BYTES, receive_file
from busload.producers.gateway.http.api import Api
from busload.producers.gateway.http.caller import Caller
from busload.producers.gateway.http.payloads import turn
from busload.producers.gateway.http.schemas import Metadata

api = Api("Batches", errors=[400, 404, 409, 413, 429, 503])

UPLOAD_PATH = "/v1/files"
_UPLOAD = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": FORM}}}}
_BYTES = "application/octet-stream"
_MAX_NEW_BATCH_BYTES = 256 * 2**10  # FastAPI reads its JSON, whatever that costs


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


def _tenant_folder(caller: Caller) -> Iterator[TenantFolder]:
    try:
        yield TenantFolder.of(caller.app.state.supervisor.data_dir, caller.session.tenant)
    except OSError as error:
        raise ConfigurationError(f"the gateway cannot use its --data-dir: {error.strerror}") from None


_Folder = Annotated[TenantFolder, Depends(_tenant_folder, scope="function")]


async def _in_its_turn(data: _Folder) -> AsyncIterator[TenantFolder]:
    async with turn(DISK_TURNS):
        yield data


_Data = Annotated[TenantFolder, Depends(_in_its_turn, scope="function")]


@api.route(f"POST {UPLOAD_PATH}", max_bytes=MAX_UPLOAD_BYTES, openapi_extra=_UPLOAD)
async def create_file(caller: Caller, data: _Folder) -> File:
    """Upload a batch's input, of up to 8 GiB. It is kept for 30 days, or as `expires_after` says."""
    return await receive_file(caller, data)


@api.route("GET /v1/files")
def list_files(
    data: _Data,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> Page[File]:
    """The files, newest first."""
    found = data.files.records(after, newest_first=order == "desc")
    return Page[File].of((file for file in found if purpose in (None, file.purpose)), limit)


@api.route("GET /v1/files/{id}")
def get_file(data: _Data, id: str) -> File:
    """A file's description."""
    return data.files.get(id)


@api.route(
    "GET /v1/files/{id}/content", response_class=StreamingResponse, responses={200: {"content": {_BYTES: {}}}}
)
def get_file_content(data: _Data, id: str) -> StreamingResponse:
    """A file's bytes."""
    # An upload is a stranger's bytes, which no browser may take for a page.
    headers = {"content-length": str(data.files.get(id).bytes), "x-content-type-options": "nosniff"}
    try:
        content = (data.files.folder(id) / records.CONTENT).open("rb")
    except FileNotFoundError:
        raise data.files.unknown(id) from None
    return StreamingResponse(_blocks(content), headers=headers, media_type=_BYTES)


@api.route("DELETE /v1/files/{id}")
def delete_file(data: _Data, id: str) -> DeletedFile:
    """Delete a file. A batch that was made from it goes on."""
    data.files.remove(data.files.get(id).id)
    return DeletedFile(id=id)


@api.route("POST /v1/batches", max_bytes=_MAX_NEW_BATCH_BYTES)
def create_batch(caller: Caller, data: _Data, new: NewBatch) -> Batch:
    """Run each line of an uploaded file, at bulk priority."""
    if data.files.get(new.input_file_id).purpose != "batch":
        raise InvalidRequest("that file is a batch's output; upload one as the input", param="input_file_id")
    data.check_room(0)
    now = int(time.time())
    batch = Batch(
        id=data.batches.new_id(),
        created_at=now,
        expires_at=now + 3600 * int(new.completion_window.removesuffix("h")),
        output_expires_after=new.output_expires_after or ExpiresAfter(),
        **new.model_dump(exclude={"output_expires_after"}),
    )
    # The batch has its own link to the input, so that the file may be deleted or expire meanwhile.
    content = data.files.folder(new.input_file_id) / records.CONTENT
    records.link_or_copy(content, data.batches.make_folder(batch.id) / records.INPUT)
    data.batches.put(batch)
    caller.app.state.supervisor.wake()
    return batch


@api.route("GET /v1/batches")
def list_batches(
    data: _Data, after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Page[Batch]:
    """The batches, newest first."""
    return Page[Batch].of((_with_cancel(data, batch) for batch in data.batches.records(after)), limit)


@api.route("GET /v1/batches/{id}")
def get_batch(data: _Data, id: str) -> Batch:
    """A batch's status and counts, and once it has ended, the ids of its output and error files."""
    return _with_cancel(data, data.batches.get(id))


@api.route("POST /v1/batches/{id}/cancel")
def cancel_batch(caller: Caller, data: _Data, id: str) -> Batch:
    """Stop a batch. What it has done is in its output file, and its other lines are in its error file."""
    batch = get_batch(data, id)
    if batch.ended_at and batch.status != "cancelled":
        raise Conflict(f"the batch has already ended as {batch.status}")
    if not batch.cancelling_at:
        records.cancel(data.batches.folder(id))
    caller.app.state.supervisor.wake()
    return _with_cancel(data, batch)


def _with_cancel(data: TenantFolder, batch: Batch) -> Batch:
    """A cancel shows at once, before the gateway that runs the batch has seen it."""
    if not batch.ended_at and (asked := records.cancelled_at(data.batches.folder(batch.id))):
        batch.status = "cancelling"
        batch.cancelling_at = asked
    return batch


def _blocks(content: IO[bytes]) -> Iterator[bytes]:
    with content:
        while block := content.read(2**20):
            yield block
