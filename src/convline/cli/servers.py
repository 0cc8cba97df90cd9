"""The commands that listen on a port. Each imports its optional dependencies when it runs."""

import errno
import secrets
import socket
import sys
import tempfile
import webbrowser
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from convline.cli.model_file import open_model_file
from convline.console import print_line
from convline.errors import ConvlineError

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send

    from convline.inference.server import UploadLimits

_LOOPBACK_HOST = "127.0.0.1"
_TOKEN_BYTE_COUNT = 16
_INVALID_TOKEN_MESSAGE = (
    "This URL lacks the server's token, which changes at each start. Open the whole URL that "
    "convline printed."
)


def serve_model(
    model: str,
    host: str,
    port: int,
    limits: "UploadLimits",
    threads: int | None,
    min_confidence: float | None,
) -> None:
    """Serve the predictions of `model`, a path or a `models:/` URI, until interrupted."""
    import uvicorn

    from convline.inference.predictor import Predictor
    from convline.inference.server import create_app

    with open_model_file(model) as path:
        predictor = Predictor(path, threads=threads, min_confidence=min_confidence)
    app = create_app(predictor, limits)
    listener = _create_listener(host, port)
    print_line(f"Serving {model} at http://{host}:{listener.getsockname()[1]} (Ctrl-C stops it)")
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def serve_review_page(port: int, use_browser: bool) -> None:
    """Serve the current project's label review page until interrupted."""
    from convline.project.paths import ProjectPaths
    from convline.review.server import create_app
    from convline.review.session import ReviewSession

    project = ProjectPaths.find_current()
    project.validate_format()
    session = ReviewSession(project)
    queues = session.list_open_items()
    queue_sizes = ", ".join(f"{name} {len(items):,}" for name, items in queues.items())
    message = (
        f"Review at {{url}} ({queue_sizes}). Ctrl-C stops it.\n"
        "Each decision is saved immediately to corrections.csv, and `dvc repro` trains with them."
    )
    _serve_with_token(create_app(session), port, message, use_browser, project.cache_directory)


def serve_mlflow_ui(port: int, use_browser: bool) -> None:
    """Show the current project's runs in MLflow, starting a server unless the store is one."""
    from convline.cli.compare import choose_ranking_metric
    from convline.lineage.mlflow_sync import get_store, sync_project
    from convline.lineage.provenance import parse_run_result
    from convline.project.paths import ProjectPaths
    from convline.tracking.client import connect_client, get_experiment_id
    from convline.tracking.registry import list_finished_runs, sync_alias_tags
    from convline.tracking.ui import START_PAGE_PATH, create_ui_app, format_runs_fragment

    project = ProjectPaths.find_current()
    store = get_store(project)
    sync_project(project)
    with connect_client(store) as client:
        sync_alias_tags(client, store.model_name)
        experiment_id = get_experiment_id(client, store)
        runs = list_finished_runs(client, store)
        results = [parse_run_result(run.info.run_name, run.data) for run in runs]
        metric_key = ".".join(choose_ranking_metric(results))
        app = None if store.is_server else create_ui_app(store, experiment_id, metric_key)
    if app:
        message = "MLflow is at {url}\nCtrl-C stops it."
        _serve_with_token(app, port, message, use_browser, project.cache_directory, START_PAGE_PATH)
        return
    url = f"{store.server_url}/{format_runs_fragment(experiment_id, metric_key)}"
    print_line(f"MLflow is at {url}")
    if use_browser and sys.stdout.isatty():
        webbrowser.open(url)


def _serve_with_token(
    app: "ASGIApp",
    port: int,
    message: str,
    use_browser: bool,
    cache_directory: Path,
    page_path: str = "",
) -> None:
    """Serve `app` on the loopback interface under a new random token, until interrupted.

    Print `message`, with the URL of `page_path` in place of `{url}`. If `use_browser` is set and
    stdout is a terminal, open that URL.
    """
    import uvicorn

    token = secrets.token_hex(_TOKEN_BYTE_COUNT)
    config = uvicorn.Config(
        _require_token(app, token),
        log_level="warning",  # the access log would contain the token
        lifespan="off",
        ws="none",
        headers=[("Referrer-Policy", "same-origin")],
    )
    with _create_listener(_LOOPBACK_HOST, port) as listener, ExitStack() as stack:
        url = f"http://{_LOOPBACK_HOST}:{listener.getsockname()[1]}/{token}/{page_path}"
        print_line(message.format(url=url))
        if use_browser and sys.stdout.isatty():
            # Any account can read a browser's arguments, so they name a file with mode 0600, as
            # in Jupyter. It is in the project, since a sandboxed browser has its own /tmp.
            redirect_file = stack.enter_context(
                tempfile.NamedTemporaryFile(suffix=".html", dir=cache_directory, buffering=0)
            )
            redirect_file.write(f'<meta http-equiv="refresh" content="0; url={url}">'.encode())
            webbrowser.open(Path(redirect_file.name).as_uri())
        uvicorn.Server(config).run([listener])


def _require_token(app: "ASGIApp", token: str) -> "ASGIApp":
    """Return an app that serves `app` under the path `/token/`, and answers 403 elsewhere.

    The token is never put in a cookie, which a browser would send to every port of the host.
    """
    from starlette.responses import JSONResponse, RedirectResponse

    async def check_token(scope: "Scope", receive: "Receive", send: "Send") -> None:
        first_segment, separator, _ = scope["path"].removeprefix("/").partition("/")
        handler = app
        if not secrets.compare_digest(first_segment.encode(), token.encode()):
            handler = JSONResponse({"detail": _INVALID_TOKEN_MESSAGE}, 403)
        elif not separator:  # the pages' relative URLs need the final slash
            handler = RedirectResponse(f"/{token}/")
        await handler({**scope, "root_path": f"/{token}"}, receive, send)

    return check_token


def _create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        remedy = " Choose another with --port." if error.errno == errno.EADDRINUSE else ""
        raise ConvlineError(f"Cannot listen on {host}:{port}: {error.strerror}.{remedy}") from None
    # Nagle's algorithm would delay each response by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
