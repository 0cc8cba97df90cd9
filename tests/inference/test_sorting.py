"""`predict --copy-to`."""

import zipfile

import pytest
from helpers import COLOURS, encode_image, make_disc, save_image
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from convline import ConvlineError, Predictor
from convline.cli.predict import predict
from convline.inference.inputs import TreeFile
from convline.inference.predictor import Prediction
from convline.inference.sorting import ImageSorter
from convline.project import artifacts
from convline.storage.filesystem import DirectoryTree


def read_files(directory):
    """Return the content of every file under `directory`, by relative path."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def test_copy_to_is_idempotent_and_never_overwrites(trained_project, tmp_path, capsys):
    model_path = artifacts.MODEL.get_path(trained_project)
    red_paths = [
        save_image(make_disc(seed, COLOURS["red"]), tmp_path / f"{seed}/same.png")
        for seed in (1, 2)
    ]
    assert [result.label for result in Predictor(model_path).predict(red_paths)] == ["red"] * 2
    blank_path = save_image(Image.new("RGB", (32, 26)), tmp_path / "blank.png")
    zipped_content = encode_image(make_disc(3, COLOURS["blue"]))
    with zipfile.ZipFile(tmp_path / "more.zip", "w") as archive:
        archive.writestr("/nested/zipped.png", zipped_content)
    output_directory = tmp_path / "sorted"
    (output_directory / "red").mkdir(parents=True)
    (output_directory / "red/same.png").write_text("existing")

    for _ in range(2):  # the second run skips the copies of the first, and adds none
        paths = [str(tmp_path), archive.filename]
        predict(str(model_path), paths, "csv", None, 1, None, output_directory)
        captured = capsys.readouterr()
        assert len(captured.out.splitlines()) == 5
        assert "Copied 4 images" in captured.err
        copies = read_files(output_directory)
        assert copies.pop("red/same.png") == b"existing"
        assert copies.pop("unsure/blank.png") == blank_path.read_bytes()
        assert copies.pop("blue/zipped.png") == zipped_content
        assert sorted(copies.values()) == sorted(path.read_bytes() for path in red_paths)
        assert all(name.startswith("red/same_") for name in copies)


@given(st.lists(st.text(min_size=1), min_size=1, max_size=4, unique=True))
@example(["..", "../up", "/tmp", "a\\b", "NUL", "x" * 300, "a", "A", "unsure", "a/b", "a_b"])
def test_any_class_name_gets_distinct_directory_under_root(tmp_path_factory, classes):
    directory = tmp_path_factory.mktemp("sorting")
    (directory / "a.png").write_text("content")
    sorter = ImageSorter(directory / "out", classes)
    for fields in ({"labels": classes}, {"labels": []}, {"labels": classes, "unsure": True}):
        sorter.copy_image(TreeFile(DirectoryTree(directory), "a.png"), Prediction(None, **fields))
    copies = {name.casefold() for name in read_files(directory)} - {"a.png"}
    assert len(copies) == len(classes) + 2
    assert (sorter.copied_count, sorter.unsure_count) == (3, 1)
    assert all(name.startswith("out/") and name.count("/") == 2 for name in copies)


def test_symlinks_do_not_redirect_copies_outside_root(tmp_path):
    (tmp_path / "a.png").write_text("content")
    for name in ("out/regular", "outside"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "out/linked").symlink_to(tmp_path / "outside")
    (tmp_path / "out/regular/a.png").symlink_to(tmp_path / "outside/new.png")
    sorter = ImageSorter(tmp_path / "out", ["regular", "linked"])
    file = TreeFile(DirectoryTree(tmp_path), "a.png")
    sorter.copy_image(file, Prediction(None, labels=["regular"]))
    with pytest.raises(ConvlineError, match="symlink"):
        sorter.copy_image(file, Prediction(None, labels=["linked"]))
    assert not read_files(tmp_path / "outside")
    assert list(read_files(tmp_path / "out/regular").values()) == [b"content"]
