"""Migrating a project's `dvc.yaml` and `conf/` to the current format, preserving user edits."""

import copy
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.error import YAMLError

from convline.config.compose import ResolvedParams, resolve_params
from convline.config.overrides import quote_strings
from convline.config.params import (
    GROUPS,
    create_yaml_editor,
    format_yaml,
    get_template_directory,
    list_conf_files,
)
from convline.console import log_info
from convline.errors import UsageError
from convline.project import artifacts, git
from convline.project.image_versions import find_versioned_images
from convline.project.paths import FORMAT_VERSION, ProjectPaths
from convline.project.scaffold import PATH_KEYS, create_identity, make_portable
from convline.storage.files import copy_file, write_text
from convline.tracking.store import TrackingSettings, TrackingStore

# The keys that format 1 listed under its stages' `params`. The user added any others.
_FORMAT_1_PARAMS = (
    *("data", "data.size", "data.levels", "data.split_seed", "data.group_pattern"),
    *("evaluate", "evaluate.target_precision", "evaluate.positive", "evaluate.target_recall"),
    *("evaluate.require", "model", "train", "seed", "export", "tracking"),
)
# Prefers an experiment with a registered model, then the directory's name, then the latest run.
_PROJECT_NAME_QUERY = """
    SELECT experiments.name FROM experiments JOIN runs USING (experiment_id)
    WHERE experiments.lifecycle_stage = 'active'
    ORDER BY experiments.name IN (SELECT name FROM registered_models) DESC,
        experiments.name = ? DESC, runs.start_time DESC
"""
_TRAILING_COMMENT_INDEX = 2  # among the four comment slots that ruamel.yaml has for each key


def upgrade_project(project: ProjectPaths) -> list[str]:
    """Upgrade the project, and return the paths of the changed files.

    It is idempotent, and safe to repeat after an interruption.
    """
    # These include an experiment's overrides, which stay active.
    params = resolve_params(project.conf_directory, project.params_file).params
    identity = _choose_identity(project, params["tracking"])
    params = copy.deepcopy(params)
    params["tracking"] |= identity
    for group in GROUPS:
        _make_paths_portable(project, group, params[group])
    template = get_template_directory()

    def merge_config(config: Any) -> None:
        _merge_config(config, create_yaml_editor().load(template / "conf/config.yaml"))
        for key, value in reversed(identity.items()):
            tracking = _get_or_insert(config, "tracking", CommentedMap())
            if key not in tracking:
                tracking.insert(0, key, None)
            tracking[key] = quote_strings(value)

    editors: dict[str, Callable[[Any], object]] = {"conf/config.yaml": merge_config}
    for path in list_conf_files(project.conf_directory):
        if path.parent.name in GROUPS:
            name = path.relative_to(project.root).as_posix()
            editors[name] = partial(_make_paths_portable, project, path.parent.name)
    pipeline_template = create_yaml_editor().load(template / "dvc.yaml")
    editors["dvc.yaml"] = partial(_merge_pipeline, template=pipeline_template)
    edited_texts = {}
    for name, edit in editors.items():
        try:
            document = create_yaml_editor().load(project.root / name)
            original_text = format_yaml(document)
            edit(document)
        except (YAMLError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"Cannot read {name}, so nothing was changed: {error}") from None
        if format_yaml(document) != original_text:
            edited_texts[name] = format_yaml(document)

    changed_names = [*_remove_git_identity(project), *_mirror_images(project, params["data"])]
    option_paths = sorted(path.relative_to(template) for path in template.glob("conf/*/**/*.yaml"))
    added_names = [path.as_posix() for path in option_paths if not (project.root / path).exists()]
    if not (added_names or edited_texts):
        return changed_names
    for name in added_names:
        copy_file(template / name, project.root / name)
    for name, text in edited_texts.items():  # dvc.yaml holds the format version, so it is last
        write_text(project.root / name, text)
    conf_hash = resolve_params(project.conf_directory, project.params_file).conf_hash
    write_text(project.params_file, ResolvedParams(params, conf_hash).to_yaml())
    if identity:
        log_info(
            f"The project is now named '{identity['project_name']}' in MLflow, in any directory. "
            "If your runs are under another name, set tracking.experiment and tracking.model_name."
        )
    return [*changed_names, *added_names, *edited_texts, "params.yaml"]


def _choose_identity(project: ProjectPaths, tracking_params: dict[str, Any]) -> dict[str, str]:
    """Return the `tracking` settings that fix the names under which the runs were logged.

    Only a project whose runs are in its own store gets an id, which changes its name in any other.
    """
    if tracking_params["project_name"]:
        return {}
    store = TrackingStore.from_settings(project.workspace, TrackingSettings(**tracking_params))
    name = project.workspace.resolve().name
    database = store.database
    if not (database and database.is_relative_to(store.directory.parent)):
        return {"project_name": name}
    if not database.exists():  # any runs were logged elsewhere
        return (
            {"project_name": name}
            if (project.root / "dvc.lock").exists()
            else create_identity(name)
        )
    if not (tracking_params["experiment"] or tracking_params["model_name"]):
        # The directory may have been renamed since the runs. Importing MLflow would take seconds.
        with suppress(sqlite3.Error), closing(sqlite3.connect(database)) as connection:
            (name,) = connection.execute(_PROJECT_NAME_QUERY, [name]).fetchone() or (name,)
    return create_identity(name) | {"project_name": name}


def _make_paths_portable(project: ProjectPaths, group: str, group_params: Any) -> None:
    """Make the absolute paths into the project's repository relative, in one group's params."""
    for name, value in (group_params or {}).items():
        if f"{group}.{name}" in PATH_KEYS and isinstance(value, str) and os.path.isabs(value):
            group_params[name] = type(value)(make_portable(Path(value), project.root))


def _remove_git_identity(project: ProjectPaths) -> list[str]:
    """Remove the identity that `init` used to leave, and return the changed file, if any."""
    keys = [
        key
        for key, value in git.FALLBACK_IDENTITY.items()
        if git.query_git(project.root, "config", "--local", key) == value
    ]
    for key in keys:
        git.run_git(project.root, "config", "--local", "--unset-all", key)
    git.update_experiment_identity(project.root)
    return [".git/config"] if keys else []


def _mirror_images(project: ProjectPaths, data_params: dict[str, Any]) -> Iterator[str]:
    """Make each `.dvc` file of the images track a mirror, and yield the paths of those changed."""
    for source in filter(None, (data_params["source"], data_params["unlabelled"])):
        images = find_versioned_images(project, source)
        # Applying an experiment of an earlier format reverts the upgrade, and deletes newer images.
        if images and images.convert_to_mirror(project.format_version < FORMAT_VERSION):
            yield f"{images.name}.dvc"


def _merge_config(config: Any, template: Any) -> None:
    """Make `config`, the document in `conf/config.yaml`, load the packaged defaults and groups."""
    if template["defaults"][0] not in config["defaults"]:
        config["defaults"].insert(0, dict(template["defaults"][0]))
    groups = [group for item in config["defaults"] if isinstance(item, dict) for group in item]
    for item in template["defaults"][:-1]:  # the last is `_self_`
        ((group, option),) = item.items()
        if option is None and group not in groups:  # it goes after the group that it overrides
            has_self_last = config["defaults"][-1] == "_self_"
            config["defaults"].insert(len(config["defaults"]) - has_self_last, {group: None})
    hydra_section = _get_or_insert(config, "hydra", CommentedMap())
    _add_missing_items(hydra_section, "searchpath", template["hydra"]["searchpath"])


def _merge_pipeline(pipeline: Any, template: Any) -> None:
    """Add the stages, dependencies and outputs that `pipeline`, from `dvc.yaml`, lacks."""
    insert_index = 0
    for name, template_stage in template["stages"].items():
        if name not in pipeline["stages"]:  # in order, so that the report stage still runs last
            pipeline["stages"].insert(insert_index, name, template_stage)
        insert_index = [*pipeline["stages"]].index(name) + 1
        stage = pipeline["stages"][name]
        if stage.get("params"):
            for key in [key for key in stage["params"] if key in _FORMAT_1_PARAMS]:
                stage["params"].remove(key)
            if not stage["params"]:
                _remove_key(stage, "params")
        for field in ("deps", "outs", "metrics"):
            _add_missing_items(stage, field, template_stage.get(field, []))
        if "meta" in template_stage:
            _get_or_insert(stage, "meta", {}).update(template_stage["meta"])
    _add_missing_items(pipeline, "params", template["params"])

    report_path = artifacts.REPORT.relative_path
    outputs = pipeline["stages"]["report"]["outs"]
    for index, output in enumerate(outputs):
        if output == report_path:
            options = CommentedMap(cache=False)
            options.fa.set_flow_style()
            outputs[index] = CommentedMap({report_path: options})
            comment, *_ = outputs.ca.items.pop(index, [None])
            outputs[index].ca.items[report_path] = [None, None, comment, None]
        elif isinstance(output, dict) and report_path in output:
            output[report_path]["cache"] = False


def _get_or_insert(mapping: Any, key: str, default: Any) -> Any:
    """Return `mapping[key]`, inserting `default` if it is missing.

    It goes before the last key, whose trailing comments may describe whatever follows.
    """
    if key not in mapping:
        mapping.insert(max(len(mapping) - 1, 0), key, default)
    return mapping[key]


def _add_missing_items(mapping: Any, key: str, required_items: list[Any]) -> None:
    """Insert each of `required_items` whose path is not in the list `mapping[key]`."""

    def get_path(item: Any) -> str:
        return next(iter(item)) if isinstance(item, dict) else item

    for index, item in enumerate(required_items):
        items = _get_or_insert(mapping, key, [])
        if get_path(item) not in map(get_path, items):
            items.insert(min(index, len(items) - 1), item)


def _remove_key(mapping: Any, key: str) -> None:
    """Remove `key`, and move the comments after it, which it owns, to the previous key."""
    previous_key = [*mapping][[*mapping].index(key) - 1]
    comment = mapping.ca.items.get(key, [None] * 4)[_TRAILING_COMMENT_INDEX]
    if comment:
        slots = mapping.ca.items.setdefault(previous_key, [None] * 4)
        if slots[_TRAILING_COMMENT_INDEX]:
            slots[_TRAILING_COMMENT_INDEX].value += comment.value.lstrip("\n")
        else:
            slots[_TRAILING_COMMENT_INDEX] = comment
    del mapping[key]
