"""A multipart upload, written straight into --data-dir. Starlette's parser would spool it in /tmp first."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from fastapi import Request
from pydantic import ValidationError
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import ClientDisconnect

from busload.errors import InvalidRequest
from busload.producers.gateway.batches.records import CONTENT, ExpiresAfter, File, RecordStore
from busload.producers.gateway.batches.tenant_folder import TenantFolder
from busload.producers.gateway.http.payloads import HungUp, turn
from busload.producers.jobs.journal import sync
from busload.wire.bodies import explain
from busload.wire.shares import Pool

MAX_UPLOAD_BYTES = 8 * 2**30
_MAX_FORM_BYTES = 2**16  # of all but the file itself
_BLOCK_BYTES = 2**20
DISK_TURNS = Pool[object](4)  # on the threads that read and write --data-dir

FORM: dict[str, Any] = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "purpose": {"const": "batch"},
        "expires_after[seconds]": ExpiresAfter.model_json_schema()["properties"]["seconds"],
    },
}


class Upload:
    """One form, parsed as it arrives. Its methods block. The file's given name is only ever a label."""

    def __init__(self, content_type: str, target: Path) -> None:
        kind, options = parse_options_header(content_type)
        if kind.lower() != b"multipart/form-data" or not 0 < len(options.get(b"boundary", b"")) <= 200:
            raise InvalidRequest("send the file as multipart/form-data, with the fields file and purpose")
        self.filename: str | None = None
        self.size = 0
        self._target = target
        self._fields: dict[str, bytes] = {}
        self._header = self._disposition = b""
        self._field: str | None = None  # None inside the file
        self._form_bytes = 0
        self._ended = False
        self._content: list[bytes] = []
        self._parser = MultipartParser(
            options[b"boundary"],
            {
                "on_header_field": self._on_header,
                "on_header_value": self._on_header,
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._on_part,
                "on_part_data": self._on_data,
                "on_end": self._on_end,
            },
        )

    def feed(self, data: bytes) -> None:
        try:
            self._parser.write(data)
        except FormParserError:
            raise InvalidRequest("the body is not well-formed multipart/form-data") from None
        with self._target.open("ab") as file:
            self.size += file.write(b"".join(self._content))
        self._content.clear()

    def finish(self) -> dict[str, str]:
        """The form's other fields, once the file is safely on disk."""
        if not self._ended:
            raise InvalidRequest("the body ends in the middle of the form")
        if self.filename is None:
            raise InvalidRequest("file is required", param="file")
        sync(self._target)
        return {name: value.decode(errors="replace") for name, value in self._fields.items()}

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._header += self._counted(data[start:end])

    def _on_header_end(self) -> None:
        if self._header.lower().startswith(name := b"content-disposition"):
            self._disposition = self._header[len(name) :]
        self._header = b""

    def _on_part(self) -> None:
        _, options = parse_options_header(self._counted(self._disposition + b" "))
        self._disposition = b""
        self._field = options.get(b"name", b"").decode(errors="replace")
        if self._field != "file":
            self._fields[self._field] = b""
        elif self.filename is not None:
            raise InvalidRequest("send one file at a time", param="file")
        else:
            self._field = None
            self.filename = options.get(b"filename", b"file").decode(errors="replace")[:255]

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._field is None:
            self._content.append(data[start:end])
        else:
            self._fields[self._field] += self._counted(data[start:end])

    def _on_end(self) -> None:
        self._ended = True

    def _counted(self, data: bytes) -> bytes:
        self._form_bytes += len(data)
        if self._form_bytes > _MAX_FORM_BYTES:
            raise InvalidRequest(f"the form's other fields are over {_MAX_FORM_BYTES:,} bytes")
        return data


async def receive_file(request: Request, data: TenantFolder) -> File:
    """Store the file of a form. A form that is refused leaves nothing behind."""
    files, file_id = data.files, data.files.new_id()
    upload = Upload(request.headers.get("content-type", ""), files.folder(file_id) / CONTENT)
    try:
        async with turn(DISK_TURNS):
            await asyncio.to_thread(files.make_folder, file_id)
            await asyncio.to_thread(data.check_room, int(request.headers.get("content-length", 0)))
        async for block in _blocks(request):
            async with turn(DISK_TURNS):
                await asyncio.to_thread(data.check_room, len(block))
                await asyncio.to_thread(upload.feed, block)
        async with turn(DISK_TURNS):
            return await asyncio.to_thread(_store_upload, files, file_id, upload)
    except Exception:
        await asyncio.to_thread(files.remove, file_id)
        raise


async def _blocks(request: Request) -> AsyncIterator[bytes]:
    pending = bytearray()
    try:
        async for chunk in request.stream():
            pending += chunk
            if len(pending) >= _BLOCK_BYTES or not chunk:
                yield bytes(pending)
                pending.clear()
    except ClientDisconnect:
        raise HungUp("the caller hung up") from None


def _store_upload(files: RecordStore[File], file_id: str, upload: Upload) -> File:
    fields = upload.finish()
    if fields.get("purpose") != "batch":
        message = 'purpose must be "batch"; this gateway keeps files for nothing else'
        raise InvalidRequest(message, param="purpose")
    keys = {name: f"expires_after[{name}]" for name in ExpiresAfter.model_fields}
    given = {name: fields[key] for name, key in keys.items() if key in fields}
    try:
        seconds = ExpiresAfter.model_validate(given).seconds
    except ValidationError as error:
        raise InvalidRequest(f"expires_after.{explain(error).message}", param="expires_after") from None
    file = File.new(file_id, upload.filename or "file", "batch", size=upload.size, keep_seconds=seconds)
    files.put(file)
    return file
