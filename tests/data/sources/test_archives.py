"""Archives, unsupported formats, and copying a source into a project."""

import io
import random
import re
import shutil
import tarfile
import zipfile
from contextlib import suppress

import pytest
from compression.zstd import CompressionParameter
from helpers import (
    REPOSITORY_ROOT,
    apply_overrides,
    encode_image,
    make_photo,
    make_project,
    read_output_table,
    run_stages,
    write_photos,
)
from source_helpers import (
    PHOTO_BYTES,
    get_labels,
    load_project_settings,
    read_error,
    read_manifest,
    read_suggested_overrides,
    write_directories,
    write_files,
    write_images,
)

from convline.config.overrides import write_overrides
from convline.data.sources.archives import open_image_tree
from convline.errors import ConvlineError, UnreadableImageError
from convline.project.scan import scan_source
from convline.project.sources import copy_source
from convline.storage.cache import DirectoryCache


@pytest.mark.parametrize("archive_format", ["tar", "gztar", "xztar", "zstdtar"])
def test_tar_gives_same_records_as_directory(tmp_path, archive_format):
    directory = write_directories(tmp_path / "set", "train/a", "train/猫", "test/a", "test/猫")
    archive = shutil.make_archive(tmp_path / "all", archive_format, directory)
    assert read_manifest(archive).records == read_manifest(directory).records


def test_tar_member_cannot_escape_extraction_directory(tmp_path):
    directory = write_photos(tmp_path / "set", [f"{c}/{n}.png" for c in "ab" for n in range(5)])
    with tarfile.open(tmp_path / "all.tgz", "w:gz") as archive:
        archive.add(directory, "photos")
        archive.add(directory / "a/0.png", "../escaped.png")
    project = run_stages(make_project(tmp_path / "p", tmp_path / "all.tgz"), "prepare")
    assert len(read_output_table(project, "splits.csv")) == 10
    assert not list(tmp_path.rglob("escaped.png"))


@pytest.mark.parametrize("archive_format", ["gztar", "zstdtar"])
def test_truncated_tar_is_rejected(tmp_path, archive_format):
    archive = tmp_path / shutil.make_archive(
        tmp_path / "all", archive_format, write_directories(tmp_path / "s", "a")
    )
    archive.write_bytes(archive.read_bytes()[:-300])
    with pytest.raises(ConvlineError, match=re.escape(f"{archive} could not be unpacked")):
        read_manifest(archive)


def make_member(name, **fields):
    member = tarfile.TarInfo(name)
    for key, value in fields.items():
        setattr(member, key, value)
    return member


def write_archive(path, contents, extra_members=()):
    """Write `(name, content)` pairs to a zip or tar, with checksums where it can have them."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in contents:
                archive.writestr(zipfile.ZipInfo(name), content)
        return path
    compression = path.suffix[1:].removeprefix("tar")
    options = {"options": {CompressionParameter.checksum_flag: 1}} if compression == "zst" else {}
    with tarfile.open(path, f"w:{compression}", **options) as archive:
        for name, content in contents:
            archive.addfile(make_member(name, size=len(content)), io.BytesIO(content))
        for member in extra_members:
            archive.addfile(member)
    return path


def open_archive(path):
    return open_image_tree(path, None, DirectoryCache(path.parent / "cache"))


SMALL_IMAGES = {f"{'ab'[n % 2]}/{n}.png": encode_image(make_photo(n, (4, 4))) for n in range(6)}


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "tar.xz", "tar.zst", "zip"])
def test_corrupt_archive_loses_no_member_silently(tmp_path, suffix):
    contents = SMALL_IMAGES | {"patients.csv": b"file,patient\n"}
    original = write_archive(tmp_path / f"original.{suffix}", contents.items()).read_bytes()
    used_length = len(original.rstrip(b"\0")) if suffix == "tar" else len(original)
    rng = random.Random(0)
    error_count = 0
    for trial in range(150):
        corrupt = bytearray(original)
        offset = rng.randrange(used_length) if trial % 5 else used_length - rng.randint(1, 12)
        if trial % 3:
            corrupt[offset] ^= 1 << rng.randrange(8)
        elif trial % 2:
            del corrupt[rng.choice([offset, offset // 512 * 512]) :]
        else:
            corrupt[offset // 512 * 512 : offset // 512 * 512 + 512] = bytes(512)
        path = tmp_path / f"{trial}.{suffix}"
        path.write_bytes(corrupt)
        try:
            tree = open_archive(path)
            actual = {}
            for name in tree.list_files():
                actual[name] = None  # the audit reports it
                with suppress(UnreadableImageError):
                    actual[name] = tree.read_bytes(name)
        except ConvlineError:
            error_count += 1
            continue
        assert len(actual) == len(contents), trial
        assert actual["patients.csv"] is not None, trial
        for name, content in actual.items():
            # A plain tar has checksums for its headers only.
            assert content in (None, contents.get(name)) or (suffix == "tar" and name in contents)
    assert error_count > 50


@pytest.mark.parametrize("suffix", ["tar", "zip"])
@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("name", "message"),
    [("a/" * 20_000 + "x.png", "64 deep"), ("x" * 60_000, "4,096 bytes"), ("./a/0.png", "a/0.png")],
    ids=["deep", "long", "duplicate"],
)
def test_unusable_member_name_is_rejected(tmp_path, suffix, name, message):
    path = write_archive(tmp_path / f"a.{suffix}", [*SMALL_IMAGES.items(), (name, PHOTO_BYTES)])
    with pytest.raises(ConvlineError, match=message):
        read_manifest(path)


@pytest.mark.parametrize("suffix", ["tar", "zip"])
def test_members_above_archive_root_are_read(tmp_path, suffix):
    contents = [(f"../{name}", content) for name, content in SMALL_IMAGES.items()]
    manifest = read_manifest(write_archive(tmp_path / f"a.{suffix}", contents))
    assert get_labels(manifest).keys() == SMALL_IMAGES.keys()


def test_tar_links_are_resolved_without_copies(tmp_path):
    links = [
        make_member("a/0.png", type=tarfile.LNKTYPE, linkname="a/0.png"),
        make_member("b/hard.png", type=tarfile.LNKTYPE, linkname="./a/0.png"),
        make_member("b/soft.png", type=tarfile.SYMTYPE, linkname="../b/hard.png"),
        make_member("b/loop.png", type=tarfile.SYMTYPE, linkname="loop.png"),
        make_member("c", type=tarfile.SYMTYPE, linkname="/elsewhere"),
    ]
    path = write_archive(tmp_path / "a.tar.gz", SMALL_IMAGES.items(), links)
    tree = open_archive(path)
    content = SMALL_IMAGES["a/0.png"]
    assert tree.read_bytes("b/hard.png") == tree.read_bytes("b/soft.png") == content
    assert tree.path.read_bytes().count(content) == 1
    with pytest.raises(UnreadableImageError, match="link"):
        tree.read_bytes("b/loop.png")
    with pytest.raises(ConvlineError, match=r"/elsewhere.*data\.exclude"):
        read_manifest(path)
    assert read_manifest(path, "data.exclude=c").classes == ["a", "b"]


def test_sparse_tar_members_are_not_expanded(tmp_path):
    def write_sparse_tar(name, header):
        sparse_fields = {"size": str(2**29), "numblocks": "1", "map": f"0,{len(header)}"}
        pax_headers = {f"GNU.sparse.{key}": value for key, value in sparse_fields.items()}
        path = write_archive(tmp_path / f"{name}.tar", SMALL_IMAGES.items())
        with tarfile.open(path, "a") as archive:
            member = make_member(name, size=len(header), pax_headers=pax_headers)
            archive.addfile(member, io.BytesIO(header))
        return path

    tree = open_archive(write_sparse_tar("video.mp4", b"....ftypisom"))
    assert "video.mp4" in tree.list_files()
    assert tree.path.stat().st_size < 10_000
    with pytest.raises(ConvlineError, match="256 MiB"):
        open_archive(write_sparse_tar("image.png", PHOTO_BYTES))


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz", "set/a/0x0.png", "set/labels.csv"])
def test_lfs_pointer_is_reported(tmp_path, name):
    directory = write_directories(tmp_path / "set", "a", "b")
    write_files(tmp_path, {name: ["version https://git-lfs.github.com/spec/v1", "size 9"]})
    with pytest.raises(ConvlineError, match="git lfs pull"):
        read_manifest(directory if name.startswith("set") else tmp_path / name)


def write_code_page_zip(path, names, encoding):
    """Write a zip with `names` in `encoding`, by patching placeholders: zipfile writes UTF-8."""
    placeholders = {
        f"{index}".ljust(len(name.encode(encoding)), "~"): name for index, name in enumerate(names)
    }
    with zipfile.ZipFile(path, "w") as archive:
        for placeholder in placeholders:
            archive.writestr(placeholder, PHOTO_BYTES)
    content = path.read_bytes()
    for placeholder, name in placeholders.items():
        content = content.replace(placeholder.encode(), name.encode(encoding))
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    ("encoding", "classes"), [("cp866", ["кошки", "псы"]), ("cp932", ["犬", "表"])]
)
def test_zip_with_code_page_class_names_suggests_encoding(tmp_path, encoding, classes):
    source = write_code_page_zip(
        tmp_path / "w.zip", [f"{name}/1.png" for name in classes], encoding
    )
    override = f"data.zip_encoding={encoding}"
    assert f"'{classes[0]}/1.png':\n    {override}" in read_error(source)
    assert override in read_suggested_overrides(source)
    assert read_manifest(source, override).classes == classes


def test_code_page_in_file_names_only_is_accepted(tmp_path):
    source = write_code_page_zip(tmp_path / "w.zip", ["a/фото.png", "b/фото.png"], "cp866")
    assert read_manifest(source).classes == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "format_name"),
    [("{}/1.dcm", "DICOM"), ("{}/IM0001", "DICOM"), ("data/{}.parquet", "Parquet")],
)
def test_unsupported_format_is_reported(tmp_path, name, format_name):
    write_files(tmp_path, {name.format(letter): bytes(128) + b"DICM" for letter in "abc"})
    assert f"3 {format_name}" in read_error(tmp_path)
    assert f"3 {format_name}" in read_error(write_images(tmp_path, ["preview.png"]))


def test_documented_parquet_script_produces_readable_source(tmp_path, monkeypatch):
    from pyarrow import Table, parquet

    (tmp_path / "data").mkdir()
    for split in ("train", "test"):
        rows = [{"image": {"bytes": PHOTO_BYTES, "path": None}, "label": n % 2} for n in range(4)]
        parquet.write_table(Table.from_pylist(rows), tmp_path / f"data/{split}-00000.parquet")
    monkeypatch.chdir(tmp_path)
    docs_text = (REPOSITORY_ROOT / "docs/data.md").read_text(encoding="utf-8")
    exec(re.findall(r"```python\n(.*?)```", docs_text, re.DOTALL)[0], {})
    records = read_manifest(tmp_path / "images").records
    assert (len(records), {record.split for record in records}) == (8, {"train", "test"})


@pytest.mark.parametrize("layout", ["directory", "tar", "two tables", "absolute", "table and tar"])
def test_copied_source_is_self_contained(tmp_path, layout):
    directory = write_directories(tmp_path / "original/set", "a", "b", "junk")
    paths = sorted(path.relative_to(directory) for path in directory.glob("*/*"))
    lines = [
        f"{directory / path if layout == 'absolute' else path},{path.parent}" for path in paths
    ]
    archive = shutil.make_archive(tmp_path / "original/all", "gztar", directory)
    write_files(directory, {"train.csv": lines[::3] + lines[1::3], "val.csv": lines[2::3]})
    source, *overrides = {
        "directory": [directory],
        "tar": [archive],
        "two tables": [directory / "train.csv", "data.tables=[val.csv]"],
        "absolute": [write_files(tmp_path / "original/lists", {"t.csv": lines}) / "t.csv"],
        "table and tar": [tmp_path / "original/lists/t.csv", "data.images=../all.tar.gz"],
    }[layout]
    project = make_project(tmp_path / "p", source, *overrides)
    apply_overrides(project, "data.classes={junk: null}")
    settings = load_project_settings(project).data
    write_overrides(project.conf_directory, copy_source(project, settings, project.root))
    manifest, tree = scan_source(project, load_project_settings(project))
    assert get_labels(manifest) == {p.as_posix(): p.parent.name for p in paths[:6]}
    assert tree.original_path.is_relative_to(project.root / "data")


@pytest.mark.parametrize("source", ["set", "set/t.csv"])
@pytest.mark.parametrize("unlabelled_path", ["set/inbox", "other/set", "other/set.zip"])
def test_copied_source_includes_unlabelled_images(tmp_path, source, unlabelled_path):
    original = write_directories(
        tmp_path / "original", "set/a", "set/b", unlabelled_path.removesuffix(".zip")
    )
    if unlabelled_path.endswith(".zip"):
        shutil.make_archive(original / "other/set", "zip", original / "other/set")
    lines = [f"{p.parent.name}/{p.name},{p.parent.name}" for p in original.glob("set/[ab]/*")]
    write_files(original, {"set/t.csv": ["file,label", *lines]})
    project = make_project(
        tmp_path / "p", original / source, f"data.unlabelled={original / unlabelled_path}"
    )
    settings = load_project_settings(project).data
    write_overrides(project.conf_directory, copy_source(project, settings, project.root))
    shutil.rmtree(original)
    manifest, tree = scan_source(project, load_project_settings(project))
    assert (manifest.classes, len(manifest.records)) == (["a", "b"], 6)
    assert sorted(tree.unlabelled.list_files()) == ["2x0.png", "2x1.png", "2x2.png"]
