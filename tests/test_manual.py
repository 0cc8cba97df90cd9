"""Tests that the manual matches the product."""

import re
import shutil
import sys

import pytest
from helpers import REPOSITORY_ROOT, run_command, write_shapes
from ruamel.yaml import YAML

from convline.config.params import flatten_params

PAGES = [
    REPOSITORY_ROOT / "README.md",
    REPOSITORY_ROOT / "CHANGELOG.md",
    *sorted(REPOSITORY_ROOT.glob("docs/*.md")),
]


def read_page(page):
    return page.read_text(encoding="utf-8")


def test_settings_page_lists_each_setting_once():
    keys = set()
    # Deeper files hold a component's arguments.
    for file in [*REPOSITORY_ROOT.glob("conf/*.yaml"), *REPOSITORY_ROOT.glob("conf/*/*.yaml")]:
        prefix = "" if file.parent.name == "conf" else f"{file.parent.name}."
        keys |= {prefix + key for key in flatten_params(YAML(typ="safe").load(file))}
    rows = re.findall(
        r"^\| `([\w.]+)` \|", read_page(REPOSITORY_ROOT / "docs/settings.md"), re.MULTILINE
    )
    assert sorted(rows) == sorted(
        key for key in keys if not key.endswith(("defaults", "searchpath"))
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", read_page(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_page(target), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings
            ]


@pytest.mark.full
def test_readme_commands_run(tmp_path):
    """Run them in a clone that links to this environment, so that make has nothing to install."""
    clone = tmp_path / "convline"
    for name in run_command("git", "ls-files", cwd=REPOSITORY_ROOT).stdout.splitlines():
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY_ROOT / name, clone / name)
    run_command("git", "init", cwd=clone)
    (clone / ".venv").mkdir()
    (clone / ".venv/bin").symlink_to(f"{sys.prefix}/bin")
    (clone / ".venv/installed").touch()
    write_shapes(tmp_path / "Pictures/pets", count_per_class=12)
    write_shapes(tmp_path / "Pictures/new", count_per_class=1, first_seed=500)

    clone_script, user_images_script = re.findall(
        r"```sh\n(.*?)```", read_page(PAGES[0]), re.DOTALL
    )
    # The make that runs this test would hand its own options down, and all tests would run again.
    environment = {"MAKEFLAGS": "", "TEST_OPTIONS": "tests/storage/test_arrays.py"}
    result = run_command("bash", "-ec", clone_script, cwd=clone, **environment)
    assert float(re.search(r"Test accuracy ([\d.]+)%", result.stdout)[1]) >= 82
    assert " passed" in result.stdout
    result = run_command("bash", "-ec", user_images_script.replace("~", str(tmp_path)), cwd=clone)
    predictions = re.findall(r"^(\w+) .*%  .*/new/(\w+)/", result.stdout, re.MULTILINE)
    assert sorted(predictions) == [(name, name) for name in ("blue", "green", "red")]
