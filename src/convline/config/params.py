"""Params, which are settings as nested dictionaries: their defaults, and which stage uses which."""

import io
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

GROUPS = ("data", "model", "train")  # Hydra's config groups
# These locate inputs and records, and change no result.
_LOCATION_KEYS = (
    *("data.source", "data.images", "data.unlabelled"),
    *("model.weights", "train.launcher", "tracking"),
)
# The sections that each stage uses, and those excluded from them. A new key needs no change here.
_STAGE_SECTIONS = {
    "prepare": (("data",), _LOCATION_KEYS),
    "train": (("model", "train", "seed", "data.size", "evaluate.folds"), _LOCATION_KEYS),
    "evaluate": (("evaluate",), ("evaluate.require",)),
    "export": (("export.outputs",), ()),
    "check": (("evaluate.require", "export"), ()),
    "suggest": ((), ()),
    "report": ((*GROUPS, "seed", "evaluate", "export", "tracking"), ()),
}


def get_template_directory() -> Path:
    """Return the directory with the default `conf/` and `dvc.yaml`, in a wheel or a checkout."""
    wheel_directory = Path(__file__).parents[1] / "template"
    return wheel_directory if wheel_directory.is_dir() else Path(__file__).parents[3]


@cache
def _load_template_config(name: str) -> dict[str, Any]:
    config = YAML(typ="safe").load(get_template_directory() / "conf" / f"{name}.yaml")
    return {key: value for key, value in config.items() if key not in ("defaults", "hydra")}


def get_common_defaults() -> dict[str, Any]:
    """Return the defaults that do not depend on the option selected in any config group."""
    return {
        "data": _load_template_config("data/base"),
        "model": {},
        "train": _load_template_config("train/base"),
        **_load_template_config("config"),
    }


def list_group_options(conf_directory: Path, group: str) -> list[str]:
    return sorted({path.stem for path in (conf_directory / group).glob("*.yaml")} - {"base"})


def list_conf_files(conf_directory: Path) -> list[Path]:
    """Return `config.yaml`, and the YAML files and config groups that a defaults list selects.

    Every option of a group is included, since an experiment can select it without editing `conf/`.
    """
    names_by_path = {
        path: path.relative_to(conf_directory).parts[0].removesuffix(".yaml")
        for path in conf_directory.rglob("[!.]*.yaml")
    }
    used_paths = [path for path, name in names_by_path.items() if name in ("config", *GROUPS)]
    for path in used_paths:  # which grows
        if len(used_paths) == len(names_by_path):
            break
        with suppress(YAMLError, LookupError, TypeError):
            names = re.split(r"[][{}/@:,'\s]+", str(YAML(typ="safe").load(path)["defaults"]))
            used_paths += (
                other_path
                for other_path, name in names_by_path.items()
                if {name, f"{name}.yaml"}.intersection(names) and other_path not in used_paths
            )
    return sorted(used_paths)


def load_template_options(group: str) -> dict[str, dict[str, Any]]:
    """Return the params of each option that convline ships for a config group, by its name."""
    names = list_group_options(get_template_directory() / "conf", group)
    return {name: _load_template_config(f"{group}/{name}") for name in names}


def apply_defaults(params: dict[str, Any]) -> dict[str, Any]:
    """Return `params` with the default for each missing setting.

    The model's defaults are selected by `model.family`, since a project may name its file freely.
    """
    family = flatten_params(params).get("model.family")
    options = load_template_options("model").values()
    model_defaults = next((option for option in options if option["family"] == family), {})
    return _merge_recursively(get_common_defaults() | {"model": model_defaults}, params)


def _merge_recursively(base: Any, update: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(update, dict)):
        return update
    return {key: _merge_recursively(base.get(key), value) for key, value in (base | update).items()}


def create_yaml_editor() -> YAML:
    """Return a parser that preserves comments and order, and writes in the style of `conf/`."""
    yaml = YAML()
    yaml.width = 4096
    yaml.preserve_quotes = True
    yaml.indent(sequence=4, offset=2)
    yaml.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    return yaml


def format_yaml(document: Any) -> str:
    stream = io.StringIO()
    create_yaml_editor().dump(document, stream)
    return stream.getvalue()


def flatten_params(params: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaf values of `params` by their dotted keys. An empty dictionary is a leaf."""
    flat_params: dict[str, Any] = {}
    for key, value in params.items():
        if isinstance(value, dict) and value:
            flat_params |= flatten_params(value, f"{prefix}{key}.")
        else:
            flat_params[f"{prefix}{key}"] = value
    return flat_params


def drop_location_params(params: dict[str, Any]) -> dict[str, Any]:
    """Return the flattened params, without those that only locate inputs and records."""
    return {
        key: value
        for key, value in flatten_params(params).items()
        if not is_in_sections(key, _LOCATION_KEYS)
    }


def select_stage_params(stage: str, params: dict[str, Any]) -> dict[str, Any]:
    """Return the flattened params whose change makes `stage` run again."""
    included, excluded = _STAGE_SECTIONS[stage]
    return {
        key: value
        for key, value in flatten_params(params).items()
        if is_in_sections(key, included) and not is_in_sections(key, excluded)
    }


def is_in_sections(key: str, sections: tuple[str, ...]) -> bool:
    """Return whether the dotted `key` equals one of `sections` or is nested under one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)
