"""Hashing the code that a stage or a cache runs, without importing it."""

import ast
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from convline.storage.files import hash_bytes, hash_values

_PACKAGE_PARENT = Path(__file__).parents[2]
_TOP_LEVEL_DEFINITION = re.compile(r"\n\n\n(?:def |class |@)")
# The distributions whose version can change a result, by the name under which they are imported.
_LIBRARIES = {
    **{name: name for name in ("numpy", "torch", "torchvision", "timm", "onnx", "onnxruntime")},
    **{name: name for name in ("pytorch_lightning", "matplotlib", "jinja2", "mlflow")},
    **{name: name for name in ("scipy", "tifffile", "pillow_heif")},
    "PIL": "pillow",
}


def compute_code_hash(
    module: str, project_root: Path | None = None, excluded: tuple[str, ...] = ()
) -> str:
    """Return a hash of `module`, of all that it imports, and of the libraries' versions.

    Imports are followed within convline and within `project_root`, except into the modules and
    packages in `excluded`. Raises `ModuleNotFoundError` if `module` or one of `excluded` names a
    convline module that does not exist, since a hash of nothing would never change.
    """
    for name in (module, *excluded):
        if _is_convline_module(name) and not _find_source_file(name, None):
            raise ModuleNotFoundError(f"Cannot hash {name}: convline has no such module.")
    excluded_prefixes = tuple(f"{name}." for name in excluded)
    hashes: dict[str, str] = {}
    visited: set[str] = set()
    package_directories: dict[str, Path] = {}
    pending = [module]
    while pending:
        name = pending.pop()
        if name in visited or f"{name}.".startswith(excluded_prefixes):
            continue
        visited.add(name)
        path = _find_source_file(name, project_root)
        library = _LIBRARIES.get(name.partition(".")[0])
        if path:
            source = _read_source(path)
            hashes[name] = hash_bytes(source.encode())
            package = name if path.stem == "__init__" else name.rpartition(".")[0]
            package_directories[package] = path.parent
            pending += find_imports(source, package)
        elif library:
            hashes[library] = get_library_version(library)
    for package, directory in package_directories.items():
        for path in directory.glob("templates/*.html"):
            hashes[f"{package}/{path.name}"] = hash_bytes(_read_source(path).encode())
    return hash_values(hashes)


@cache  # stages share most of their code
def find_imports(source: str, package: str) -> list[str]:
    """Return every name that `source` may import as a module, inside functions too."""
    try:
        statements = _parse_through_last_import(source).body
    except SyntaxError:  # in a user's file, whose import will report it
        return []
    names: list[str] = []
    for statement in _iter_runtime_statements(statements):
        if isinstance(statement, ast.Import):
            names += (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            module = statement.module or ""
            if statement.level:
                module = f"{package.rsplit('.', statement.level - 1)[0]}.{module}".strip(".")
            names += (module, *(f"{module}.{alias.name}".lstrip(".") for alias in statement.names))
    return [name for name in names if name]


@cache
def get_library_version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:  # installed under another name, as onnxruntime-gpu is
        return "unknown"


def _parse_through_last_import(source: str) -> ast.Module:
    """Parse `source` without the definitions after its last import, which are most of it."""
    definition = _TOP_LEVEL_DEFINITION.search(source, source.rfind("import") + 1)
    if definition:
        with suppress(SyntaxError):  # the match may be inside a string
            return ast.parse(source[: definition.start()])
    return ast.parse(source)


def _iter_runtime_statements(statements: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield `statements` and those nested in them, except under `if TYPE_CHECKING`."""
    for statement in statements:
        yield statement
        match statement:
            case ast.If(test=ast.Name(id="TYPE_CHECKING"), orelse=else_statements):
                yield from _iter_runtime_statements(else_statements)
            case _:
                for block in ("body", "orelse", "finalbody", "handlers", "cases"):
                    yield from _iter_runtime_statements(getattr(statement, block, ()))


def _is_convline_module(name: str) -> bool:
    return name.partition(".")[0] == "convline"


def _find_source_file(module: str, project_root: Path | None) -> Path | None:
    # An installed convline shares its parent directory with every other library.
    root = _PACKAGE_PARENT if _is_convline_module(module) else project_root
    if root is None:
        return None
    stem = os.path.join(root, *module.split("."))  # thousands of Paths would be slow to create
    for path in (f"{stem}.py", os.path.join(stem, "__init__.py")):
        if os.path.isfile(path):
            return Path(path)
    return None


def _read_source(path: Path) -> str:
    """Return the text of `path`, with the same line endings on any system."""
    return path.read_text(encoding="utf-8-sig", errors="replace")
