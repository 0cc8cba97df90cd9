"""MLflow's web UI: the URL of its runs table, and its application for a store with no server."""

import json
import os
from urllib.parse import urlencode

from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Mount, Route
from starlette.types import ASGIApp

from convline.tracking.registry import ALIAS_TAG
from convline.tracking.store import TrackingStore

START_PAGE_PATH = "start"

# The UI keeps its mode and its columns only in localStorage, where its own controls save them.
# This page adds to them there, so that they survive navigation and reloading.
_START_PAGE = """<!doctype html>
<title>MLflow</title>
<script>
const { experimentId, columns, fragment } = %s;
try {
  localStorage["mlflow.workflowType_v1"] = '"machine_learning"';
  localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] = "true";  // it narrows the table
  const key = `MLflowLocalStorage-1.1-ExperimentPage-["${experimentId}"]-ReactComponentState`;
  const state = JSON.parse(localStorage[key] ?? "{}");
  state.selectedColumns = [...new Set([...(state.selectedColumns ?? []), ...columns])];
  localStorage[key] = JSON.stringify(state);
} finally {
  location.replace(`./${fragment}`);
}
</script>
"""


def format_runs_fragment(experiment_id: str, metric_key: str) -> str:
    """Return the URL fragment of the experiment's runs, with the highest `metric_key` first."""
    query = {
        "workflowType": "machine_learning",
        "orderByKey": f"metrics.`{metric_key}`",
        "orderByAsc": "false",
    }
    return f"#/experiments/{experiment_id}/runs?{urlencode(query)}"


def create_ui_app(store: TrackingStore, experiment_id: str, metric_key: str) -> ASGIApp:
    """Return the application that `mlflow server` runs, bound to `store`, with a start page.

    That command would serve it from a subprocess, which has no access control and which survives
    a SIGKILL of its parent. The page at `START_PAGE_PATH` opens the experiment's runs, with
    columns for `metric_key`, the recipe and the alias.
    """
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"  # no process runs the LLM jobs
    os.environ["MLFLOW_MODEL_CATALOG_URI"] = ""  # the default downloads LLM price lists
    from mlflow.server.fastapi_app import app
    from mlflow.server.handlers import initialize_backend_stores

    initialize_backend_stores(store.uri, store.uri, (store.directory / "artifacts").as_uri())
    view = {
        "experimentId": experiment_id,
        "columns": [f"metrics.`{metric_key}`", "params.`train.recipe`", f"tags.`{ALIAS_TAG}`"],
        "fragment": format_runs_fragment(experiment_id, metric_key),
    }
    start_page = _START_PAGE % json.dumps(view)
    start_route = Route(f"/{START_PAGE_PATH}", lambda _: HTMLResponse(start_page))
    return Starlette(routes=[start_route, Mount("/", app)])
