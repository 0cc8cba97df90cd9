"""Serve the review page and its JSON API to a browser on the same machine."""

import asyncio
import io
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Annotated, Any

from fastapi import Body, FastAPI, HTTPException, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, FailFast

from convline.data.corrections import Correction, escape_surrogates
from convline.data.manifest import ImageRecord
from convline.errors import ConvlineError, UnreadableImageError
from convline.images import decode_preview, open_image
from convline.parallel import count_usable_cores
from convline.review.session import ReviewData, ReviewItem, ReviewSession
from convline.storage.files import hash_bytes

_MAX_ITEMS_PER_REQUEST = 200
_MAX_BODY_BYTES = 4_000_000
_MAX_ERROR_LOCATION_LENGTH = 100
_MAX_LOSSLESS_SIDE = 128
_STATIC_MEDIA_TYPES = {"": "text/html", "page.css": "text/css", "page.js": "text/javascript"}
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class _SavedRow(BaseModel):
    """A row of `corrections.csv`, as the page receives it and sends it back to undo it."""

    path: str
    label: str
    action: str
    digest: str


def create_app(session: ReviewSession) -> FastAPI:
    """Return the app that serves `static/page.html`, its API and its images."""
    app = FastAPI(openapi_url=None)
    decoder_pool = ThreadPoolExecutor(count_usable_cores())

    @app.middleware("http")
    async def validate_headers(
        request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        response: Response
        if not _is_allowed_request(request):
            response = _create_error_response("Cross-origin requests are not allowed.", 403)
        elif not _is_within_body_limit(request):
            message = f"A request body needs a Content-Length of at most {_MAX_BODY_BYTES:,} bytes."
            response = _create_error_response(message, 413)
        else:
            response = await call_next(request)
        response.headers.update(_SECURITY_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.exception_handler(ConvlineError)
    @app.exception_handler(OSError)
    def handle_error(_request: Request, error: Exception) -> Response:
        return _create_error_response(str(error), 409)

    @app.exception_handler(RequestValidationError)
    def handle_invalid_request(_request: Request, error: RequestValidationError) -> Response:
        """Report the first error without its input, which may be large or, like NaN, not JSON."""
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))[:_MAX_ERROR_LOCATION_LENGTH]
        return _create_error_response(f"Invalid {location}: {first_error['msg']}.", 422)

    @app.get("/api/project")
    def get_project() -> dict[str, Any]:
        session.reload_if_stale()
        return {
            "name": escape_surrogates(session.project.workspace.name),
            "isMultiLabel": session.data.is_multi_label,
            "exampleDigests": session.data.example_digests,
        }

    @app.get("/api/items")
    def list_items(
        queue: str = "",
        offset: Annotated[int, Query(ge=0)] = 0,
        limit: Annotated[int, Query(ge=0, le=_MAX_ITEMS_PER_REQUEST)] = 1,
    ) -> dict[str, Any]:
        open_items = session.list_open_items()
        return {
            "openCounts": {name: len(items) for name, items in open_items.items()},
            "classes": session.list_classes(),
            "items": list(map(_serialize_item, open_items.get(queue, [])[offset : offset + limit])),
        }

    @app.post("/api/decide")
    def save_decisions(
        labels: Annotated[dict[str, str | None], Body(max_length=_MAX_ITEMS_PER_REQUEST)],
    ) -> list[_SavedRow]:
        return [
            _SavedRow(path=row.path, label=row.label, action=row.action, digest=row.digest)
            for row in session.save_decisions(labels)
        ]

    @app.post("/api/undo")
    def undo_decisions(rows: Annotated[list[_SavedRow], FailFast(), Body()]) -> None:
        session.undo_decisions(
            [Correction(row.path, row.label, row.action, row.digest) for row in rows]
        )

    @app.get("/images/{digest}")
    async def get_image(
        digest: str, side: Annotated[int, Query(ge=16, le=8192)] = 1280
    ) -> Response:
        """Serve an image by digest, never by path, so that no request can name another file."""
        if digest not in session.data.paths_by_digest:
            raise HTTPException(404, "No image under review has this digest.")
        future = decoder_pool.submit(_render_preview, session.data, digest, side)
        return await asyncio.wrap_future(future)

    @app.get("/")
    @app.get("/{name}")
    def get_static_file(name: str = "") -> Response:
        if name not in _STATIC_MEDIA_TYPES:
            raise HTTPException(404)
        content = files(__package__).joinpath("static", name or "page.html").read_bytes()
        return Response(content, media_type=_STATIC_MEDIA_TYPES[name])

    return app


def _is_allowed_request(request: Request) -> bool:
    """Return whether `request` comes from the review page, or only opens it.

    Any website can make a browser send requests to this server, even under the site's host name
    (cross-site request forgery and DNS rebinding).
    """
    headers = request.headers
    host = headers.get("host", "")
    if host.partition(":")[0] not in ("127.0.0.1", "localhost"):
        return False
    if request.method == "GET" and request.scope["path"] == f"{request.scope['root_path']}/":
        return True  # any site may link to the page
    return (
        headers.get("origin", f"http://{host}") == f"http://{host}"
        and headers.get("sec-fetch-site", "none") in ("none", "same-origin")
        # A form cannot send JSON, and another site's script needs a CORS preflight to do so.
        and (request.method == "GET" or headers.get("content-type") == "application/json")
    )


def _is_within_body_limit(request: Request) -> bool:
    """Return whether the body has a declared length, which the server enforces, in the limit."""
    is_chunked = "transfer-encoding" in request.headers
    return not is_chunked and int(request.headers.get("content-length", 0)) <= _MAX_BODY_BYTES


def _create_error_response(message: str, status_code: int) -> Response:
    return JSONResponse({"detail": escape_surrogates(message)}, status_code)


def _serialize_item(item: ReviewItem) -> dict[str, Any]:
    """Return `item` with the keys that `static/page.js` reads."""
    return {
        "digest": item.digest,
        "files": [_serialize_file(file) for file in item.files],
        "label": None if item.label is None else str(item.label),
        "suggested": str(item.suggested),
        "confidence": item.confidence,
        "inTest": item.in_test,
        "isOod": item.is_ood,
        "votes": item.votes,
        "nearDuplicate": item.near_duplicate and _serialize_file(item.near_duplicate),
    }


def _serialize_file(file: ImageRecord) -> dict[str, str]:
    return {"path": escape_surrogates(file.path), "label": str(file.label), "digest": file.digest}


def _render_preview(data: ReviewData, digest: str, max_side: int) -> Response:
    """Return an image as PNG or JPEG, decoded as for the model.

    Browsers cannot show HEIC or TIFF, and clip 16-bit images.
    """
    try:
        content = data.tree.read_bytes(data.paths_by_digest[digest])
        if hash_bytes(content) != digest:
            raise UnreadableImageError("changed since the last run")
        preview = decode_preview(open_image(content), data.input_spec, max_side)
    except UnreadableImageError as error:
        raise HTTPException(
            404, escape_surrogates(f"This image cannot be shown: {error}.")
        ) from None
    image_format = "png" if max(preview.size) <= _MAX_LOSSLESS_SIDE else "jpeg"
    buffer = io.BytesIO()
    preview.save(buffer, image_format, quality=92)
    headers = {"Cache-Control": "private, max-age=600"}
    return Response(buffer.getvalue(), headers=headers, media_type=f"image/{image_format}")
