"""Parsing `key=value` overrides, and applying them to params or to the files in `conf/`.

Values are YAML, as in `conf/`. Hydra's override grammar cannot express a class name such as
`Cherry_(sour)` or `café` as a key, even in quotes. This module imports no Hydra.
"""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode
from ruamel.yaml.scalarstring import SingleQuotedScalarString

from convline.config.params import (
    GROUPS,
    create_yaml_editor,
    flatten_params,
    get_common_defaults,
    is_in_sections,
    list_group_options,
)
from convline.errors import UsageError, format_names

_MAX_KEY_DEPTH = 3  # as in train.augment.rotate or data.classes.NAME
# These bypass the YAML parser, since paths and patterns are often invalid YAML, as `*.tmp` is.
_RAW_STRING_KEYS = (
    *("data.source", "data.images", "data.unlabelled", "data.zip_encoding"),
    *("data.label_pattern", "data.group_pattern", "model.name", "model.weights", "model.module"),
    *("tracking.uri", "tracking.experiment", "tracking.model_name"),
)
_RAW_STRING_LIST_KEYS = ("data.exclude", "data.tables", "evaluate.positive", "train.launcher")
# Every scalar under these keys is a string: 007 is not 7, and 2025-01-08 is not a date.
STRING_KEYS = (*_RAW_STRING_KEYS, *_RAW_STRING_LIST_KEYS, "data.classes")
# A quote opens a string only at the start of a scalar, so the one in `it's` does not.
_QUOTED_STRING = re.compile(r"""(?<=[\s:,[{])('(''|[^'])*'|"(\\.|[^"\\])*")""")


def parse_overrides(arguments: list[str]) -> dict[str, Any]:
    """Return the value of each `key=value` argument by its dotted key."""
    overrides = {}
    for argument in arguments:
        key, separator, text = argument.lstrip("+").partition("=")
        if not (key and separator):
            raise UsageError(f"An override must have the form key=value, got '{argument}'.")
        try:
            overrides[key] = _parse_value(key, text)
        except YAMLError:
            raise UsageError(f"The value in '{argument}' is not valid YAML.") from None
    return overrides


def _parse_value(key: str, text: str) -> Any:
    if key in _RAW_STRING_LIST_KEYS and text.startswith("[") and text.endswith("]"):
        items = re.findall(r"""\s*('[^']*'|"[^"]*"|[^,]+)""", text[1:-1])
        return [_strip_quotes(item.strip()) for item in items if item.strip()]
    if key in (*_RAW_STRING_KEYS, *_RAW_STRING_LIST_KEYS):
        return None if text == "null" else _strip_quotes(text)
    if text.startswith(("{", "[")):
        text = _add_space_after_keys(text)
    # The C parser rejects a colon inside an unquoted string in a list or mapping.
    node = YAML(typ="safe", pure=True).compose(text)
    return _construct_value(key, node) if node else None


def _strip_quotes(text: str) -> str:
    return re.sub(r"^(['\"])(.*)\1$", r"\2", text)


def _add_space_after_keys(text: str) -> str:
    """Convert Hydra's `{a:b}` to YAML's `{a: b}`, and change no other colon.

    In an item of a mapping that has no `: `, the first unquoted colon ends the key.
    """
    masked_text = _QUOTED_STRING.sub(lambda match: "_" * len(match[0]), text)
    characters = list(text)
    open_brackets = []
    for match in re.finditer(r"([][{},])([^][{},]*)", masked_text):
        delimiter, item = match.groups()
        if delimiter in "[{":
            open_brackets.append(delimiter)
        elif delimiter in "]}":
            del open_brackets[-1:]
        if open_brackets[-1:] == ["{"] and ":" in item and ": " not in item:
            characters[match.start(2) + item.index(":")] = ": "
    return "".join(characters)


def _construct_value(key: str, node: ScalarNode | SequenceNode | MappingNode) -> Any:
    """Convert the YAML `node` of the setting `key` to Python. Mapping keys are always strings."""
    if isinstance(node, SequenceNode):
        return [_construct_value(key, item) for item in node.value]
    if isinstance(node, MappingNode):
        children = {name.value: child for name, child in node.value if isinstance(name, ScalarNode)}
        if len(children) < len(node.value):
            raise YAMLError("The keys of a mapping must be unique scalars.")
        return {name: _construct_value(f"{key}.{name}", child) for name, child in children.items()}
    if is_in_sections(key, ("data.columns",)):  # a name, unless it is a position or null
        is_string = not re.fullmatch(r"0|-?[1-9]\d*|~|", node.value)
    else:
        is_date = str(node.tag).endswith(":timestamp")  # which no setting accepts
        is_string = is_date or key in GROUPS or is_in_sections(key, STRING_KEYS)
    if node.style or (is_string and node.value != "null"):
        return node.value
    return YAML(typ="safe").load(node.value)


def expand_sections(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `overrides` with each mapping for a section replaced by a dotted key for each item.

    A section, such as `train` or `data.columns`, has fixed keys, so a mapping merges into it. A
    mapping for any other key, such as `data.classes`, is that setting's whole value.
    """
    expanded: dict[str, Any] = {}
    for key, value in overrides.items():
        if isinstance(value, Mapping) and _is_section(key):
            expanded |= expand_sections({f"{key}.{name}": item for name, item in value.items()})
        else:
            expanded[key] = value
    return expanded


def merge_overrides(params: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the nested `params` with the dotted keys of `overrides` applied.

    Raises `UsageError` for a key that is neither a setting nor an item in the value of one.
    """
    merged = copy.deepcopy(params)
    leaves = flatten_params(get_common_defaults()) | flatten_params(params)
    setting_keys = tuple(leaves.keys() - GROUPS)
    for key, value in expand_sections(overrides).items():
        if not is_in_sections(key, setting_keys):
            raise UsageError(f"{key} is not a setting.")
        *parent_names, name = _split_key(key)
        _get_parent(merged, parent_names, key)[name] = value
    return merged


def write_overrides(conf_directory: Path, overrides: dict[str, Any]) -> None:
    """Write each override into the file in `conf_directory` that defines it, keeping comments.

    An unknown key is written too, since the valid keys depend on the model. `validate_params`
    reports it.
    """
    overrides = expand_sections(overrides)
    yaml = create_yaml_editor()
    config_path = conf_directory / "config.yaml"
    documents = {config_path: yaml.load(config_path)}
    # The items of Hydra's defaults list, except the last, which is `_self_`.
    selections = {group: item for item in documents[config_path]["defaults"][:-1] for group in item}

    # A component's group, such as train/optimizer, is nested in the directory of another.
    component_groups = {group for group in selections if "/" in group}

    for group in overrides.keys() & {*GROUPS, *component_groups}:
        option = overrides.pop(group)
        options = list_group_options(conf_directory, group)
        if option not in options:
            raise UsageError(f"{group} must be one of {format_names(options, 12)}, got {option!r}.")
        selections[group][group] = option
    for key, value in overrides.items():
        names = _split_key(key)
        if len(names) == _MAX_KEY_DEPTH:  # the last may be a class name
            names[-1] = quote_strings(names[-1])
        path = config_path
        if names[0] in GROUPS:
            group = names.pop(0)
            path = conf_directory / group / "base.yaml"
            if not (path.exists() and names[0] in yaml.load(path)):
                path = path.with_name(f"{selections[group][group]}.yaml")
        component_group = "/".join(key.split(".")[:2])
        is_argument = component_group in component_groups and len(names) > 1
        if is_argument and selections[component_group][component_group]:
            option = selections[component_group][component_group]
            path, names = conf_directory / component_group / f"{option}.yaml", names[1:]
        document = documents.setdefault(path, yaml.load(path))
        if is_argument and len(names) > 1 and document.get(names[0]) == "auto":
            document[names[0]] = {}
        _get_parent(document, names[:-1], key)[names[-1]] = quote_strings(value)
    for path, document in documents.items():
        yaml.dump(document, path)


def _split_key(key: str) -> list[str]:
    """Split a dotted key. The last name may contain dots, as a class name can."""
    return key.split(".", _MAX_KEY_DEPTH - 1)


def _is_section(key: str) -> bool:
    """Return whether `key` holds a fixed set of settings, as opposed to being one."""
    default_keys = flatten_params(get_common_defaults())
    return key in GROUPS or any(name.startswith(f"{key}.") for name in default_keys)


def _get_parent(root: dict[str, Any], parent_names: list[str], key: str) -> dict[str, Any]:
    """Return the mapping under `parent_names` in which `key` is set, creating it if missing."""
    parent = root
    for name in parent_names:
        parent = parent.setdefault(name, {})
        if not isinstance(parent, dict):
            raise UsageError(f"{key} is not a setting.")
    return parent


def quote_strings(value: Any) -> Any:
    """Quote and escape each string: Hydra reads `no` as false, and `${` as an interpolation."""
    if isinstance(value, Mapping):
        return {quote_strings(key): quote_strings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [quote_strings(item) for item in value]
    if isinstance(value, Path):
        return quote_strings(value.as_posix())
    if isinstance(value, str):
        return SingleQuotedScalarString(re.sub(r"(\\*)\$\{", r"\1\1\\${", value))
    return value
