"""Composing and validating settings."""

import sys

import pytest
from helpers import (
    REPOSITORY_ROOT,
    STAGES,
    apply_overrides,
    make_project,
    run_command,
    run_stages,
    write_photos,
)

from convline.config.compose import resolve_params
from convline.config.params import select_stage_params
from convline.config.settings import validate_params
from convline.errors import UsageError

OPTIONS = [
    f"{path.parent.name}={path.stem}"
    for path in sorted(REPOSITORY_ROOT.glob("conf/*/*.yaml"))
    if path.stem != "base"
]


@pytest.mark.parametrize("option", OPTIONS)
def test_every_config_group_option_is_valid(tmp_path, option):
    project = make_project(tmp_path, "images", option, base_overrides=())
    assert (
        validate_params(resolve_params(project.conf_directory, project.params_file).params).seed
        == 0
    )


def test_committed_params_match_conf(tmp_path):
    project = make_project(tmp_path, None, base_overrides=())
    expected = resolve_params(project.conf_directory, project.params_file).to_yaml()
    assert (REPOSITORY_ROOT / "params.yaml").read_text() == expected


@pytest.mark.parametrize(
    ("override", "pattern"),
    [
        ("train.epoch=3", r"train\.epoch .* train\.epochs"),
        (
            "train.epochs=0",
            "train.epochs is 0.* 1.*'auto'",
        ),
        ("train.epochs=true", "train.epochs is True"),
        ("train.lr=.nan", "train.lr is nan"),
        ("model.name=resnet18", "model.name .* this model"),
        ("train.tune=all", "train.tune=all"),
        ("data.size=-4", "data.size is -4"),
        ("data.label_pattern=cat", "data.label_pattern"),
        ("data.columns.path=2", "data.columns"),
        ("evaluate.target_recall=0.9", "evaluate.positive"),
        ("evaluate.positive=pink", "'blue', 'green', 'red'"),
        ("evaluate.require={acuracy: 0.5}", "test.acuracy"),
        ("tracking.uri=https://me:hunter2@localhost", "tracking.uri.*password"),
        ("data.source=nowhere", "nowhere"),
        ("data.source=conf", "conf"),
        ("data.source=.", "data.source.*project"),
    ],
)
def test_invalid_setting_raises_one_line_error(tmp_path, shapes_directory, override, pattern):
    with pytest.raises(UsageError, match=pattern) as raised:
        run_stages(make_project(tmp_path, shapes_directory, override), "configure")
    assert "\n" not in str(raised.value)
    assert "hunter2" not in str(raised.value)
    assert not (tmp_path / "params.yaml").exists()


@pytest.mark.parametrize("name", ["010", "1.10", "12:30"])
@pytest.mark.parametrize(
    ("file_name", "old_text", "new_text"),
    [
        ("data/base.yaml", "classes: {}", "classes: {8: a, NAME : b}"),
        ("data/base.yaml", "classes: {}", "classes: {a: NAME}"),
        ("config.yaml", "positive: null", "positive: [NAME]"),
        ("config.yaml", "class_mix: data", "class_mix: {a: 0.50, NAME : 0.50}"),
    ],
)
def test_unquoted_numeric_class_name_is_rejected(tmp_path, name, file_name, old_text, new_text):
    project = make_project(tmp_path, None, base_overrides=())
    text = (REPOSITORY_ROOT / "conf" / file_name).read_text()
    (project.conf_directory / file_name).write_text(
        text.replace(old_text, new_text.replace("NAME", name))
    )
    with pytest.raises(UsageError, match=rf"'{name}'.*line \d+ of conf/{file_name}"):
        resolve_params(project.conf_directory, project.params_file)


def test_missing_setting_gets_its_default(tmp_path):
    project = make_project(tmp_path, None, base_overrides=["model=fastnet"])
    expected = resolve_params(project.conf_directory, project.params_file).params
    (project.conf_directory / "train/base.yaml").write_text("augment: {rotate: 0}")
    (project.conf_directory / "model/mine.yaml").write_text("family: fastnet")
    apply_overrides(project, "model=mine")
    assert resolve_params(project.conf_directory, project.params_file).params == expected


@pytest.mark.parametrize(
    ("key", "expected_stages"),
    [
        ("data.new", ["prepare"]),
        ("data.size", ["prepare", "train"]),
        ("data.source", []),
        ("train.new", ["train"]),
        ("evaluate.new", ["evaluate"]),
        ("evaluate.folds", ["train", "evaluate"]),
        ("evaluate.require", ["check"]),
        ("export.new", ["check"]),
        ("tracking.new", []),
    ],
)
def test_setting_invalidates_only_its_stages(key, expected_stages):
    section, name = key.split(".")
    invalidated_stages = [
        stage for stage in STAGES[1:] if select_stage_params(stage, {section: {name: {"a": 1}}})
    ]
    assert invalidated_stages == [*expected_stages, "report"]


def test_yaml_syntax_error_reports_file_and_line(tmp_path, shapes_directory):
    project = make_project(tmp_path, shapes_directory)
    (project.conf_directory / "train/base.yaml").write_text("epochs: 3\n\tlr: 1\n")
    with pytest.raises(UsageError, match=r"(?s)base\.yaml.*line 2"):
        run_stages(project, "configure")


def test_overrides_persist_until_conf_is_edited(tmp_path, shapes_directory, capsys):
    project = run_stages(make_project(tmp_path, shapes_directory), "configure")
    project.params_file.write_text(
        project.params_file.read_text().replace("epochs: 3", "epochs: 9")
    )
    assert run_stages(project, "configure").load_params()["train"]["epochs"] == 9
    assert "Active overrides: train.epochs=9" in capsys.readouterr().out
    apply_overrides(project, "seed=4")
    assert run_stages(project, "configure").load_params()["train"]["epochs"] == 3
    assert "train.epochs=3 seed=4" in capsys.readouterr().out


def test_configure_fails_before_heavy_imports(tmp_path):
    project = make_project(tmp_path / "project", write_photos(tmp_path / "images", ["cat/1.png"]))
    command = (sys.executable, "-X", "importtime", "-m", "convline", "stage", "configure")
    result = run_command(*command, cwd=project.root, expected_status=2)
    assert "'cat'" in result.stderr
    assert not {"torch", "mlflow", "numpy"} & set(result.stderr.split())
