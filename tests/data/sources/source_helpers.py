"""Write small sources, read them as `init` does, and extract the overrides that errors suggest."""

import re
import shlex
import tempfile
from functools import cache
from pathlib import Path

import pytest
from helpers import encode_image, make_photo, make_project

from convline.config.compose import resolve_params
from convline.config.settings import validate_params
from convline.data.classes import validate_trainable
from convline.data.sources.source import open_source
from convline.errors import UsageError
from convline.storage.cache import DirectoryCache

PHOTO_BYTES = encode_image(make_photo(0, (40, 30)))
CLASSES = ("ant", "bee", "cat")


def write_files(root, contents):
    """Write `{path: content}` below `root`. A content is bytes, text or a list of lines."""
    for name, content in contents.items():
        data = "\n".join(content) + "\n" if isinstance(content, list) else content
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return root


def write_images(root, paths):
    """Write the same photo to each of `paths` below `root`."""
    return write_files(root, dict.fromkeys(paths, PHOTO_BYTES))


def write_directories(root, *directories):
    """Write three images, with names that are unique below `root`, to each of `directories`."""
    return write_images(
        root,
        [f"{name}/{index}x{n}.png" for index, name in enumerate(directories) for n in range(3)],
    )


def load_project_settings(project):
    return validate_params(resolve_params(project.conf_directory, project.params_file).params)


@cache
def compose_data_settings(*overrides):
    """Return the `data` settings for `overrides`, composed through conf/ and Hydra."""
    with tempfile.TemporaryDirectory() as directory:
        project = make_project(Path(directory), "unused", *overrides, base_overrides=())
        return load_project_settings(project).data


def read_manifest(source, *overrides):
    """Return the manifest of `source`, after checking that it is trainable."""
    settings = compose_data_settings(*overrides)
    with tempfile.TemporaryDirectory() as directory:
        archive_cache = DirectoryCache(Path(directory))
        manifest = open_source(Path(source), settings, archive_cache).build_manifest()
    validate_trainable(manifest, settings)
    return manifest


def read_error(source, *overrides):
    """Return the message of the `UsageError` that reading `source` must raise."""
    with pytest.raises(UsageError) as error_info:
        read_manifest(source, *overrides)
    return str(error_info.value)


def read_suggested_overrides(source, *overrides):
    """Return the overrides that the error for `source` prints, as a shell would parse them."""
    lines = re.findall(r"^    (.+)", read_error(source, *overrides), re.MULTILINE)
    return [argument for line in lines for argument in shlex.split(line)]


def get_note_override(manifest):
    """Return the only override that the notes of `manifest` suggest."""
    (override,) = re.findall(r" add (.+)", "\n".join(manifest.notes))
    return shlex.split(override)[0]


def get_labels(manifest):
    return {record.path: str(record.label) for record in manifest.records}


def get_splits(manifest):
    return {record.path: record.split for record in manifest.records}


def get_finding_paths(manifest, kind):
    return {finding.path for finding in manifest.findings if finding.kind == kind}
