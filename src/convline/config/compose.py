"""Resolving `conf/` into `params.yaml`, for both `dvc repro` and `dvc exp run`.

DVC composes `conf/` only in `dvc exp run`, where it overwrites `params.yaml`. So the file's header
holds a hash of the `conf/` that it came from. While that matches, an experiment's overrides apply.
"""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml as pyyaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from convline.config.overrides import STRING_KEYS
from convline.config.params import apply_defaults, flatten_params, format_yaml, list_conf_files
from convline.errors import UsageError
from convline.storage.files import hash_values

# Existing projects have this exact text in params.yaml, followed by the hash.
_HEADER_PREFIX = "# Written from conf/ by the configure stage: edit there. Stamp: "


@dataclass(frozen=True)
class ResolvedParams:
    """The params that a run uses, and the hash of the `conf/` that they came from."""

    params: dict[str, Any]
    conf_hash: str
    notice: str = ""  # for the user: active overrides, or the changes taken from conf/

    def to_yaml(self) -> str:
        return f"{_HEADER_PREFIX}{self.conf_hash}\n{format_yaml(self.params)}"


def resolve_params(conf_directory: Path, params_path: Path) -> ResolvedParams:
    """Return the params in `params_path` if they derive from this `conf/`, or else its own."""
    composed = _compose_conf(conf_directory)
    conf_paths = list_conf_files(conf_directory)
    conf_hash = hash_values(
        repr(composed), [path.read_text("utf-8", "replace") for path in conf_paths]
    )
    for path in conf_paths:
        _validate_unquoted_strings(path, conf_directory)
    composed = apply_defaults(composed)
    if not params_path.is_file():
        return ResolvedParams(composed, conf_hash)

    header = params_path.read_text("utf-8", "replace").partition("\n")[0]
    if header.startswith(_HEADER_PREFIX):
        try:
            params = dict(YAML(typ="safe").load(params_path))
        except (YAMLError, TypeError, ValueError):  # such as a merge conflict
            return ResolvedParams(composed, conf_hash)
        if header != _HEADER_PREFIX + conf_hash:
            changes = _format_changes(params, composed)
            return ResolvedParams(composed, conf_hash, f"From conf/: {changes}" if changes else "")
    elif "DVC_EXP_NAME" in os.environ:  # `dvc exp run` has just written the file
        params = _to_dict(OmegaConf.load(params_path), resolve=False)
    else:
        return ResolvedParams(composed, conf_hash)

    params = apply_defaults(params)
    overrides = _format_changes(composed, params)
    notice = (
        f"Active overrides: {overrides}\nTo keep them, write them into conf/. Editing conf/ or "
        "deleting params.yaml discards them."
    )
    return ResolvedParams(params, conf_hash, notice if overrides else "")


def _compose_conf(conf_directory: Path) -> dict[str, Any]:
    try:
        with initialize_config_dir(str(conf_directory.resolve()), version_base=None):
            return _to_dict(compose("config"))
    except (HydraException, OmegaConfBaseException, pyyaml.YAMLError, ValueError) as error:
        reason = str(error).partition("Config search path")[0].strip()
        raise UsageError(f"Cannot read conf/. {reason}") from None


def _to_dict(config: Any, resolve: bool = True) -> dict[str, Any]:
    try:
        return OmegaConf.to_container(config, resolve=resolve, throw_on_missing=True)  # type: ignore[return-value]
    except MissingMandatoryValue as error:
        raise UsageError(f"{error.full_key} is required. Set it in conf/.") from None


def _format_changes(old_params: dict[str, Any], new_params: dict[str, Any]) -> str:
    """Return `key=value` for each setting that is new or different in `new_params`."""
    old_items = flatten_params(old_params).items()
    return " ".join(
        f"{key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in flatten_params(new_params).items()
        if (key, value) not in old_items
    )


def _validate_unquoted_strings(path: Path, conf_directory: Path) -> None:
    """Raise `UsageError` if Hydra would change a string in the file by reading it as a number.

    It reads 010 as 8 and 1.10 as 1.1, which could be the name of another class.
    """
    relative_path = path.relative_to(conf_directory)
    try:
        root_node = pyyaml.compose(path.read_bytes(), pyyaml.SafeLoader)
    except pyyaml.YAMLError:  # the file is not selected, or composition would have failed
        return
    for key, node in _iter_string_nodes(root_node, ".".join(relative_path.parts[:-1])):
        if node.style or not re.match(r"[-+.]?\d", node.value):
            continue
        parsed_value = OmegaConf.create(f"- {node.value}")[0]
        if str(parsed_value) != node.value:
            raise UsageError(
                f"{key}: YAML reads {node.value} as the number {parsed_value}. Write "
                f"'{node.value}', in quotes, in line {node.start_mark.line + 1} of "
                f"conf/{relative_path.as_posix()}."
            )


def _iter_string_nodes(node: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yield the setting's key and the YAML node of each scalar that must be read as a string."""
    if isinstance(node, pyyaml.MappingNode):
        for name_node, value_node in node.value:
            if isinstance(name_node, pyyaml.ScalarNode):  # it may be a class name
                yield key, name_node
            child_key = key if key == "data.classes" else f"{key}.{name_node.value}".lstrip(".")
            yield from _iter_string_nodes(value_node, child_key)
    elif key in STRING_KEYS:
        items = node.value if isinstance(node, pyyaml.SequenceNode) else [node]
        yield from ((key, item) for item in items if isinstance(item, pyyaml.ScalarNode))
