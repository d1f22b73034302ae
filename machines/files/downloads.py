"""Sends a stored file, or the part of it that a Range header asks for, a little at a time."""

import re
from collections.abc import AsyncIterator, Iterator

from asgiref.sync import sync_to_async
from channels.db import database_sync_to_async
from django.core.files.storage import default_storage
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.utils.http import content_disposition_header

from machines.files.store import CHUNK_BYTES
from machines.models import StoredFile
from nodeagent.protocol.errors import Refusal

RANGE = re.compile(r"bytes=(\d{0,18})-(\d{0,18})")


def respond(request: HttpRequest, file: StoredFile, name: str) -> HttpResponseBase:
    try:
        size = default_storage.size(file.path)  # of a damaged copy, send what there is
    except FileNotFoundError:
        raise Refusal(f"The hub's copy of {name} is missing from its storage.", 404) from None
    tag = f'"{file.sha256}"'
    asked = RANGE.fullmatch(request.headers.get("Range", ""))
    partial = asked and any(asked.groups()) and request.headers.get("If-Range", tag) == tag
    start, end = 0, size
    if asked and partial:
        first, last = asked.groups()
        start = int(first) if first else max(0, size - int(last))
        end = min(size, int(last) + 1) if first and last else size
        if start >= end:
            return HttpResponse(status=416, headers={"Content-Range": f"bytes */{size}"})
    response = StreamingHttpResponse(chunks(file, start, end), content_type="application/octet-stream")
    if partial:
        response.status_code = 206
        response["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
    response["Content-Length"] = end - start
    response["Content-Disposition"] = content_disposition_header(True, name) or ""
    response["Accept-Ranges"] = "bytes"
    response["ETag"] = tag
    return response


def stream(content: Iterator[bytes], name: str, content_type: str) -> HttpResponseBase:
    """For a download that is made as it is sent."""

    async def parts() -> AsyncIterator[bytes]:
        while part := await database_sync_to_async(next)(content, b""):  # type: ignore[call-arg]
            yield part

    disposition = content_disposition_header(True, name) or ""
    return StreamingHttpResponse(
        parts(), content_type=content_type, headers={"Content-Disposition": disposition}
    )


async def chunks(file: StoredFile, start: int, end: int) -> AsyncIterator[bytes]:
    # Under ASGI, Django would read an ordinary iterator to its end before it sent anything.
    # Opening it this way gives the request's connection back to the pool, which slow readers would empty.
    with await database_sync_to_async(file.open)() as source:
        source.seek(start)
        while start < end and (chunk := await sync_to_async(source.read)(min(CHUNK_BYTES, end - start))):
            start += len(chunk)
            yield chunk
