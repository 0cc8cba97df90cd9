"""The code hashes that invalidate stages and caches."""

import ast

import pytest
from helpers import REPOSITORY_ROOT

from convline.project.code_hash import compute_code_hash, find_imports
from convline.storage.files import write_text


def test_code_hash_covers_imports_and_library_versions(tmp_path, monkeypatch):
    sources = {
        "net.py": "import os, pkg.blocks as b\nimport numpy as np",
        "pkg/blocks.py": "def build():\n    from . import (\n        nested,  # comment\n    )",
        "pkg/nested.py": "",
        "unused.py": "",
    }
    for name, source in sources.items():
        write_text(tmp_path / name, source)
    original_hash = compute_code_hash("net", tmp_path)
    (tmp_path / "unused.py").write_text("x = 1")
    assert compute_code_hash("net", tmp_path) == original_hash
    (tmp_path / "pkg/nested.py").write_text("x = 1")
    edited_hash = compute_code_hash("net", tmp_path)
    monkeypatch.setattr("convline.project.code_hash.get_library_version", lambda _: "99")
    assert len({original_hash, edited_hash, compute_code_hash("net", tmp_path)}) == 3


def test_code_hash_raises_for_missing_module():
    with pytest.raises(ModuleNotFoundError, match=r"convline\.stages\.missing"):
        compute_code_hash("convline.stages.missing")


def test_code_hash_raises_for_missing_excluded_module():
    with pytest.raises(ModuleNotFoundError, match=r"convline\.missing"):
        compute_code_hash("convline.errors", excluded=("convline.tracking", "convline.missing"))


def test_find_imports_matches_ast_walk_on_every_source_file():
    paths = sorted((REPOSITORY_ROOT / "src").rglob("*.py"))
    assert paths
    for path in paths:
        # Imports for type checking are skipped, so the guard is renamed to compare those too.
        source = path.read_text(encoding="utf-8").replace("if TYPE_CHECKING", "if True")
        expected = set()
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                expected |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                expected |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        assert set(find_imports(source, "convline")) == expected, path


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("if TYPE_CHECKING:\n    import typed\nelse:\n    import runtime", {"runtime"}),
        ("try:\n    import a\nexcept OSError:\n    import b\nfinally:\n    import c", {*"abc"}),
        ("match 1:\n    case 1:\n        import a", {"a"}),
        ("text = '''\nimport a\n'''  # import b", set()),
        ("import a\ntext = '''\n\n\ndef f(): pass'''", {"a"}),
        ("from ..sibling import name", {"top.sibling", "top.sibling.name"}),
    ],
)
def test_find_imports_returns_runtime_imports(source, expected):
    assert set(find_imports(source, "top.package")) == expected
