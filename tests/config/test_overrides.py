"""Parsing `key=value` overrides, and applying them to params and to `conf/`."""

import sys

import pytest
from helpers import make_project, run_command

from convline.config.compose import resolve_params
from convline.config.overrides import merge_overrides, parse_overrides
from convline.config.params import flatten_params, get_common_defaults
from convline.errors import UsageError


def resolve_with_overrides(directory, *arguments):
    project = make_project(directory, None, *arguments)
    return resolve_params(project.conf_directory, project.params_file).params


def test_merging_and_writing_overrides_give_the_same_params(tmp_path):
    arguments = [
        "data.columns.split=null",
        "data.columns={label: kind}",
        "data.classes={replaced: a}",
        "data.classes={kitten: cat, blurry: null}",
        "data.classes.v1.2=old",
        "train={augment: {rotate: 5}}",
    ]
    merged = merge_overrides(get_common_defaults(), parse_overrides(arguments))
    written = resolve_with_overrides(tmp_path, *arguments)
    expected_columns = {"path": "auto", "label": "kind", "split": None, "group": "auto"}
    for params in (merged, written):
        assert params["data"]["columns"] == expected_columns
        assert params["data"]["classes"] == {"kitten": "cat", "blurry": None, "v1.2": "old"}
        assert params["train"]["augment"]["rotate"] == 5
        assert params["train"]["augment"]["zoom"] == 0


def test_merge_overrides_does_not_modify_its_input():
    params = {"data": {"classes": {}}}
    assert merge_overrides(params, {"data.classes.a": "b"}) == {"data": {"classes": {"a": "b"}}}
    assert params == {"data": {"classes": {}}}


@pytest.mark.parametrize(
    "key", ["trian", "data.sise", "data.size.height", "data.columns.name", "seed.x", "data.columns"]
)
def test_merge_overrides_rejects_unknown_key(key):
    with pytest.raises(UsageError, match=key):
        merge_overrides(get_common_defaults(), {key: 1})


def test_overrides_module_imports_no_hydra():
    result = run_command(
        sys.executable, "-X", "importtime", "-c", "import convline.config.overrides"
    )
    assert not {"hydra", "omegaconf"} & set(result.stderr.split())


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("data.classes={007: 010, no: null}", {"007": "010", "no": None}),
        ("data.classes={Cherry_(sour):café}", {"Cherry_(sour)": "café"}),
        ("evaluate.positive=010", "010"),
        ("evaluate.positive=[010, no, 'a, b',1.10]", ["010", "no", "a, b", "1.10"]),
        ("evaluate.class_mix={010: 0.9, 8: 1e-1}", {"010": 0.9, "8": 0.1}),
        ("evaluate.class_mix=equal", "equal"),
        ("data.exclude=[*.tmp,**/old/*.[jp]*]", ["*.tmp", "**/old/*.[jp]*"]),
        ("data.exclude=*_mask.png", "*_mask.png"),
        ("data.exclude=[]", []),
        ("data.columns.label=[rust, miner]", ["rust", "miner"]),
        ("data.size=[48,96]", [48, 96]),
        (r"data.label_pattern=(\w+)_\d{2}: x", r"(\w+)_\d{2}: x"),
    ],
)
def test_override_value_reaches_params(tmp_path, argument, expected):
    value = resolve_with_overrides(tmp_path, argument)
    for name in argument.partition("=")[0].split("."):
        value = value[name]
    assert value == expected


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("train.launcher=[torchrun,--rdzv,node0:29500]", ["torchrun", "--rdzv", "node0:29500"]),
        ("train.launcher=['node0:29500']", ["node0:29500"]),
        ("data.columns.label=[16:9,'4:3']", ["16:9", "4:3"]),
        ("data.classes={'16:9':wide,\"4:3\": 'a:b, c:d'}", {"16:9": "wide", "4:3": "a:b, c:d"}),
        ("data.classes={16:9: wide, tall: 9:16}", {"16:9": "wide", "tall": "9:16"}),
        ("data.classes={wide:16:9,it's:a,that's:b}", {"wide": "16:9", "it's": "a", "that's": "b"}),
        ("evaluate.require={recall:{'16:9':0.5},f1:0.9}", {"recall": {"16:9": 0.5}, "f1": 0.9}),
        ("model.layers=[{type:conv,start_from:[[1]]}]", [{"type": "conv", "start_from": [[1]]}]),
    ],
)
def test_override_preserves_colons_in_strings(argument, expected):
    assert parse_overrides([argument]) == {argument.partition("=")[0]: expected}


@pytest.mark.parametrize("text", ["2025-01-08", "2025-13-45", "010", "1.10", "1e3", "true"])
def test_string_settings_are_not_read_as_dates_or_numbers(tmp_path, text):
    keys = ["data.unlabelled", "data.zip_encoding", "data.columns.group", "tracking.uri"]
    keys += ["model.name", "model.weights", "model.module"]
    arguments = [f"{key}={text}" for key in keys]
    arguments += [f"train.launcher=[{text}]", f"evaluate.threshold={{{text}: 0.5}}"]
    params = flatten_params(resolve_with_overrides(tmp_path, *arguments))
    assert {key: params[key] for key in keys} == dict.fromkeys(keys, text)
    assert params["train.launcher"] == [text]
    assert params[f"evaluate.threshold.{text}"] == 0.5


def test_column_positions_and_class_fractions_are_numbers():
    overrides = parse_overrides(["data.columns={path: 2, label: '3'}", "evaluate.class_mix.a=0.1"])
    assert overrides == {"data.columns": {"path": 2, "label": "3"}, "evaluate.class_mix.a": 0.1}


@pytest.mark.parametrize("value", ["{a: b, a: c}", "{[a]: b}", "{a: b", "{a: b}}"])
def test_invalid_yaml_in_override_raises_usage_error(value):
    with pytest.raises(UsageError, match=r"data\.classes"):
        parse_overrides([f"data.classes={value}"])


def test_unquoted_numeric_path_in_conf_is_rejected(tmp_path):
    project = make_project(tmp_path, None)
    (project.conf_directory / "data/base.yaml").write_text("unlabelled: 010")
    with pytest.raises(UsageError, match=r"data\.unlabelled.*'010'"):
        resolve_params(project.conf_directory, project.params_file)
