"""An HTTP server for a predictor, with limits on the size, number and speed of uploads."""

import asyncio
import io
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass
from functools import partial
from importlib.resources import files
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from convline import __version__
from convline.errors import ImageTooLargeError, UnreadableImageError
from convline.images import InputSpec, decode_preview, open_image
from convline.inference.predictor import Predictor

_MAX_PREVIEW_SIDE = 320
_MIN_LAG_SECONDS_FOR_EVICTION = 2

_BINARY_SCHEMA = {"type": "string", "format": "binary"}
_OPENAPI_REQUEST_BODY = {
    "required": True,
    "content": {
        "application/octet-stream": {"schema": _BINARY_SCHEMA},
        "multipart/form-data": {
            "schema": {"type": "object", "properties": {"file": _BINARY_SCHEMA}}
        },
    },
}
_OPENAPI_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "`label` and `confidence` (multi-label: `labels`), `probabilities`, "
        "`unsure`, `unfamiliar` (out-of-distribution), and `top` if `top_k` is set"
    },
    400: {"description": "The form does not contain exactly one file"},
    408: {"description": "The upload stalled, or was too slow"},
    413: {"description": "Too many bytes or pixels"},
    415: {"description": "Not a readable image"},
    503: {"description": "The server is busy; retry later"},
}


@dataclass(frozen=True)
class UploadLimits:
    """The limits of the server. `GET /model` reports them under these field names."""

    upload_bytes: int  # per upload
    pixels: int  # per image
    requests: int  # being received, queued or running
    stall_seconds: float = 20  # how far an upload may lag behind the minimum rate
    slowest_bytes_per_second: int = 2000  # the minimum rate

    @property
    def total_bytes(self) -> int:
        """The limit for all uploads in progress together."""
        return 8 * self.upload_bytes


@dataclass(eq=False)
class _Upload:
    """The state of one request. Its lag is the current time minus `progress_time`."""

    progress_time: float  # received bytes advance it at the minimum rate, up to the current time
    timeout: asyncio.Timeout | None = None  # set only while the body is being received
    byte_count: int = 0


class UploadLimiter:
    """Receives uploads, and enforces `UploadLimits` across all requests in progress."""

    def __init__(self, limits: UploadLimits) -> None:
        self._limits = limits
        self._uploads: set[_Upload] = set()

    @asynccontextmanager
    async def receive_file(self, request: Request) -> AsyncIterator[bytes]:
        """Yield the uploaded file, which counts towards the limits until the block exits."""
        if len(self._uploads) >= self._limits.requests:
            self._evict_slowest_upload()
        upload = _Upload(_get_loop_time())
        self._uploads.add(upload)
        try:
            async with asyncio.timeout(None) as upload.timeout:
                content = await _read_file(request, self._iter_chunks(request, upload))
            upload.timeout = None
            yield content
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, "The upload stalled.", {"Connection": "close"}) from None
        finally:
            self._uploads.discard(upload)

    def _evict_slowest_upload(self) -> None:
        """Time out the upload with the largest lag, or raise a 503 if none lags enough.

        Otherwise a client that reopens slow uploads as they time out could block every slot.
        """
        slowest = min(self._uploads, key=lambda upload: (not upload.timeout, upload.progress_time))
        now = _get_loop_time()
        if not slowest.timeout or now - slowest.progress_time < _MIN_LAG_SECONDS_FOR_EVICTION:
            raise _create_busy_error()
        self._uploads.remove(slowest)
        if not slowest.timeout.expired():
            slowest.timeout.reschedule(now)

    async def _iter_chunks(self, request: Request, upload: _Upload) -> AsyncGenerator[bytes]:
        """Yield the chunks of the request body, checking the limits before each one."""
        limits = self._limits
        stream = request.stream()
        content_length = int(request.headers.get("content-length", 0))
        while max(content_length, upload.byte_count) <= limits.upload_bytes:
            if sum(other.byte_count for other in self._uploads) > limits.total_bytes:
                raise _create_busy_error()
            if upload.timeout and upload in self._uploads:
                upload.timeout.reschedule(upload.progress_time + limits.stall_seconds)
            chunk = await anext(stream, None)
            if chunk is None:
                return
            upload.byte_count += len(chunk)
            allowed_seconds = len(chunk) / limits.slowest_bytes_per_second
            upload.progress_time = min(_get_loop_time(), upload.progress_time + allowed_seconds)
            yield chunk
        raise HTTPException(413, f"The upload is larger than {limits.upload_bytes / 1e6:g} MB.")


def _get_loop_time() -> float:
    return asyncio.get_running_loop().time()


def _create_busy_error() -> HTTPException:
    return HTTPException(503, "The server is busy. Try again.", {"Retry-After": "1"})


async def _read_file(request: Request, chunks: AsyncGenerator[bytes]) -> bytes:
    """Return the request body, or the content of its one file if it is a multipart form."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/"):
        return b"".join([chunk async for chunk in chunks])
    try:
        form = await MultiPartParser(request.headers, chunks, max_files=1, max_fields=16).parse()
    except (MultiPartException, ValueError) as error:
        raise HTTPException(400, f"The form cannot be parsed: {error}") from None
    try:
        for value in form.values():
            if isinstance(value, UploadFile):
                return await value.read()
        raise HTTPException(400, "The form contains no file.")
    finally:
        await form.close()


def create_app(predictor: Predictor, limits: UploadLimits) -> FastAPI:
    """Return the application that serves `predictor`, with an upload page at `/`."""
    # FastAPI's documentation pages are disabled, since they load scripts from another host.
    app = FastAPI(title="convline", version=__version__, docs_url=None, redoc_url=None)
    page = files(__package__).joinpath("templates", "page.html").read_text(encoding="utf-8")
    pool = ThreadPoolExecutor(predictor.threads)
    limiter = UploadLimiter(limits)

    async def process_upload[Result](
        request: Request, function: Callable[[bytes, int], Result]
    ) -> Result:
        """Receive the upload, and return `function(content, max_pixels)` from a worker thread."""
        async with limiter.receive_file(request) as content:
            try:
                return await asyncio.wrap_future(pool.submit(function, content, limits.pixels))
            except UnreadableImageError as error:
                status_code = 413 if isinstance(error, ImageTooLargeError) else 415
                raise HTTPException(status_code, f"The upload is {error}.") from None

    @app.post(
        "/predict",
        openapi_extra={"requestBody": _OPENAPI_REQUEST_BODY},
        responses=_OPENAPI_RESPONSES,
    )
    async def predict(request: Request, top_k: Annotated[int | None, Query(ge=1)] = None) -> Any:
        """Classify one image, sent as the request body or as the file of a multipart form."""
        prediction = (await process_upload(request, predictor.predict_file)).to_json(top_k)
        del prediction["path"]
        return JSONResponse(prediction)

    @app.post("/preview", include_in_schema=False)
    async def create_preview(request: Request) -> Response:
        """Return a PNG thumbnail for the page, since browsers cannot display every format."""
        encode_preview = partial(_encode_preview, predictor.metadata.input_spec)
        return Response(await process_upload(request, encode_preview), media_type="image/png")

    # The operation ids are fixed, since generated clients name their methods after them.
    @app.get("/model", operation_id="model_model_get")
    async def get_model() -> dict[str, Any]:
        """Return the model's metadata and the server's limits."""
        return predictor.metadata.to_json() | {"limits": asdict(limits)}

    @app.get("/health", operation_id="health_health_get")
    async def get_health() -> dict[str, str]:
        """Report that the server is running, regardless of its load."""
        return {"status": "ok"}

    @app.get("/", include_in_schema=False)
    async def get_page() -> HTMLResponse:
        return HTMLResponse(page)

    return app


def _encode_preview(input_spec: InputSpec, content: bytes, max_pixels: int) -> bytes:
    """Return a PNG thumbnail of the encoded image `content`."""
    file = io.BytesIO()
    decode_preview(open_image(content, max_pixels), input_spec, _MAX_PREVIEW_SIDE).save(file, "PNG")
    return file.getvalue()
