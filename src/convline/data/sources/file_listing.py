"""List the files of a source, classified as images, segmentation masks, excluded or other."""

import glob
import io
import operator
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, filterfalse
from typing import NamedTuple

from convline.console import pluralize
from convline.data.manifest import Finding
from convline.data.settings import DataSettings
from convline.data.sources.split_names import get_directory
from convline.errors import UnreadableImageError, UsageError, format_names
from convline.names import get_stem, normalize_name, sample_evenly, split_words
from convline.storage.filesystem import FileTree, validate_not_lfs_pointer

_EMBEDDED_WILDCARD = re.compile(r"(?<=[^/])\*\*|\*\*(?=[^/])")
_CONVERT = "Convert them to PNG or TIFF"
# Suffixes: (format name, remedy)
_UNSUPPORTED_FORMATS = {
    (".dcm", ".dicom", ".ima"): (
        "DICOM",
        "Convert them to 16-bit PNG, as DCMTK's `dcmj2pnm +on2 scan.dcm scan.png` does",
    ),
    (".parquet", ".arrow"): (
        "Parquet or Arrow",
        "Convert them to class directories: read the rows with pyarrow, and write the bytes of "
        "each image to a file. docs/data.md has a script, under 'Other formats'",
    ),
    (".nii", ".nii.gz"): ("NIfTI", f"{_CONVERT}, one file per slice, as `med2image` does"),
    (".npy", ".npz", ".h5", ".hdf5", ".mat", ".tfrec", ".tfrecord"): (
        "array",
        f"{_CONVERT}, one file per image",
    ),
    (".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"): (
        "camera raw",
        f"{_CONVERT}, as `dcraw -T` does",
    ),
    (".jp2", ".jxl", ".svg", ".psd", ".exr", ".tga"): (
        "unsupported image",
        f"{_CONVERT}, as ImageMagick does",
    ),
    (".pdf",): ("PDF", f"{_CONVERT}, as `pdftoppm -png` does"),
    (".mp4", ".avi", ".mov", ".mkv"): (
        "video",
        "Extract frames, as `ffmpeg -i a.mp4 a_%04d.jpg` does",
    ),
    (".zip", ".tar", ".tgz", ".tar.gz", ".7z", ".rar"): ("archive", "Unpack them"),
}

_MASK_WORD = re.compile(
    r"masks?|seg|segs|segmentations?|segmaps?|gt|gts|truths?|groundtruths?|trimaps?|labels?"
    r"|anno|annots?|annotations?|mattes?|alphas?"
)
_MASK_WORD_PREFILTER = re.compile(r"mask|seg|gt|truth|trimap|label|anno|matte|alpha")
_STEM_WITH_TAG = re.compile(r"(.+?)[ _.-]([A-Za-z\d]*[A-Za-z][A-Za-z\d]*)(?:[ _.-]\d+)?")
_PHOTO_DIRECTORY_NAMES = {"images", "imgs", "img", "jpegimages"}
_LOSSLESS_SUFFIXES = (".png", ".bmp", ".gif", ".tif", ".tiff", ".pgm", ".pbm", ".ppm")
_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF")
_DECODE_ERRORS = (UnreadableImageError, OSError, ValueError, SyntaxError, EOFError)
_MIN_FILES_PER_SCHEME = 3
_MAX_SAMPLES_PER_SCHEME = 12
_MAX_NAMING_SCHEMES = 40
_MAX_THUMBNAIL_SIZE = 96
_MAX_MASK_EDGE_DENSITY = 0.2
_MIN_EDGE_DENSITY_RATIO = 3  # of a photo to its mask


@dataclass(frozen=True)
class SourceFiles:
    """The paths in a source's tree, by kind."""

    tree: FileTree
    images: list[str]
    masks: set[str]
    excluded: set[str]  # the images that match `data.exclude`
    others: list[str]  # other files, and empty directories with a trailing `/`

    @cached_property
    def image_stems(self) -> set[str]:
        return set(map(get_stem, self.images))

    def report_skipped_images(self, used_paths: set[str]) -> list[Finding]:
        """Return a finding for each mask and each excluded image that is not in `used_paths`."""
        return [
            *(
                Finding(path, "mask", "the segmentation mask of another image")
                for path in self.masks - used_paths
            ),
            *(
                Finding(path, "excluded", "matches data.exclude")
                for path in self.excluded - used_paths
            ),
        ]

    def report_other_files(self, table_names: list[str]) -> list[Finding]:
        """Return a finding for each file that is neither an image nor in `table_names`.

        A directory without any image or table gets one finding, in place of one for each file.
        """
        directories = set(
            map(get_directory, [*self.images, *self.masks, *self.excluded, *table_names])
        )
        used_directories = {parent for name in directories for parent in _list_parents(f"{name}/")}
        unused_parents = {
            path: next((name for name in _list_parents(path) if name not in used_directories), "")
            for path in set(self.others).difference(table_names)
        }
        return list(
            {
                Finding(parent, "empty_folder", "contains no images")
                if parent
                else Finding(path, "not_an_image", "no image extension or file signature")
                for path, parent in unused_parents.items()
            }
        )

    def validate_formats(self) -> None:
        """Raise `UsageError` if the files of an unsupported format outnumber the images."""
        # DICOM files often have no extension, or a numeric one.
        names = (
            ".dcm"
            if re.search(r"(^|/)[^./]+$|\.\d+$", path)
            and self.tree.read_header(path)[128:132] == b"DICM"
            else path
            for path in self.others
        )
        file_counts = Counter(filter(None, map(_find_unsupported_format, names)))
        for (format_name, remedy), file_count in file_counts.most_common(1):
            if file_count > len(self.images):
                raise UsageError(
                    f"The source contains {pluralize(file_count, f'{format_name} file')}, which "
                    f"convline does not read. {remedy}."
                )


def list_source_files(tree: FileTree, settings: DataSettings) -> SourceFiles:
    """List and classify the files of `tree`. Raise if a glob in `data.exclude` matches none."""
    paths = list(tree.list_files())
    excluded_paths: set[str] = set()
    for pattern in settings.exclude:
        matches = list(filter(_compile_glob(pattern).match, paths))
        if not matches:
            raise UsageError(
                f"'{pattern}' in data.exclude matches none of the paths, such as "
                f"{format_names(paths, 3)}."
            )
        excluded_paths.update(matches)
    images: list[str] = []
    others: list[str] = []
    for path in filterfalse(excluded_paths.__contains__, paths):
        (images if tree.is_image(path, strict=True) else others).append(path)
    for path in sample_evenly(images, 3):  # `init` reads no other image
        validate_not_lfs_pointer(path, tree.read_header(path))
    masks = _MaskDetector(tree, images, set(map(normalize_name, settings.classes))).find_masks()
    return SourceFiles(
        tree,
        images=[path for path in images if path not in masks],
        masks=masks,
        excluded=set(filter(tree.is_image, excluded_paths)),
        others=others,
    )


def get_conversion_hint(file_name: str) -> str:
    """Return how to convert a file in a known unsupported format, or "" for any other file."""
    description = _find_unsupported_format(file_name)
    return "convline does not read {} files. {}.".format(*description) if description else ""


def _find_unsupported_format(path: str) -> tuple[str, str] | None:
    """Return the name of the unsupported format of `path` and the remedy, by its suffix."""
    formats = _UNSUPPORTED_FORMATS.items()
    return next((value for suffixes, value in formats if path.lower().endswith(suffixes)), None)


def _list_parents(path: str) -> list[str]:
    """Return the directories above `path`, outermost first: `a` and `a/b` for `a/b/c`."""
    return list(accumulate(path.split("/")[:-1], lambda parent, name: f"{parent}/{name}"))


def _compile_glob(pattern: str) -> re.Pattern[str]:
    """Compile a glob that matches a file or a directory, at any depth unless it starts with `/`."""
    pattern = re.sub(r"^\./", "/", pattern.replace("\\", "/"))
    pattern = pattern.strip("/") if pattern.startswith("/") else f"**/{pattern.strip('/')}"
    # To `glob`, a `**` inside a name is a plain `*`. Here it may cross directories too.
    variants = [_EMBEDDED_WILDCARD.sub(wildcard, pattern) for wildcard in ("*", "*/**/*")]
    expressions = (
        glob.translate(variant + descendants, recursive=True, include_hidden=True, seps="/")
        for variant in variants
        for descendants in ("", "/**")
    )
    return re.compile("|".join(expressions))


class _NamingScheme(NamedTuple):
    """How a candidate mask is named. Files with the same scheme are classified together."""

    sibling_tag: str | None  # what its stem adds to that of a sibling file; None without a sibling
    file_word: str  # the mask word in its file name
    directory_word: str  # the directory above it that has a mask word
    extension: str


@dataclass(frozen=True)
class _MaskDetector:
    """Finds the segmentation masks among images.

    A name only makes a file a candidate. A mask must also have a matching photo, and be flat where
    that photo has detail, so that drawings and a class called `mask` are kept.
    """

    tree: FileTree
    images: list[str]
    class_names: set[str]  # normalized; a directory with such a name is never a mask directory

    def find_masks(self) -> set[str]:
        """Return the paths of the masks. A sample of each naming scheme decides for all of it."""
        schemes = sorted(self._group_by_naming_scheme().items(), key=lambda item: -len(item[1]))
        masks: set[str] = set()
        for scheme, paths in schemes[:_MAX_NAMING_SCHEMES]:
            if len(paths) < _MIN_FILES_PER_SCHEME and not (
                scheme.file_word or scheme.directory_word
            ):
                continue  # the names match by coincidence
            sample = sample_evenly(paths, _MAX_SAMPLES_PER_SCHEME)
            flat_paths = list(filter(self._is_flat, sample))
            paired_count = sum(self._has_matching_photo(path, scheme) for path in flat_paths)
            if 2 * paired_count <= len(flat_paths) or 4 * paired_count < len(sample):
                continue
            masks.update(paths if flat_paths == sample else filter(self._is_flat, paths))
            if scheme.sibling_tag == "":  # add the masks whose photo has been deleted
                directories = set(map(get_directory, paths))
                orphans = [
                    path
                    for path in set(self.images) - masks
                    if path.lower().endswith(scheme.extension)
                    and get_directory(path) in directories
                ]
                if 10 * len(orphans) <= len(paths):
                    masks.update(filter(self._is_flat, orphans))
        return masks

    def _group_by_naming_scheme(self) -> dict[_NamingScheme, list[str]]:
        """Return the images whose names suggest a mask, by naming scheme."""

        @cache
        def find_directory_word(directory: str) -> str:
            mask_names = (
                re.sub(r"\d", "", name)
                for name in directory.split("/")
                if normalize_name(name) not in self.class_names and _find_mask_word(name)
            )
            return next(mask_names, "")

        paths_by_scheme = defaultdict(list)
        for path in self.images:
            may_have_mask_word = _MASK_WORD_PREFILTER.search(path.lower())
            if may_have_mask_word or path.lower().endswith(_LOSSLESS_SUFFIXES):
                directory, _, name = path.rpartition("/")
                markers = (
                    self._find_sibling(path)[1],
                    _find_mask_word(name) if may_have_mask_word else "",
                    find_directory_word(directory),
                )
                if markers != (None, "", ""):
                    paths_by_scheme[
                        _NamingScheme(*markers, path[path.rfind(".") :].lower())
                    ].append(path)
        return paths_by_scheme

    @cached_property
    def _base_path_counts(self) -> Counter[str]:
        """The number of images for each path without its extension."""
        return Counter(path.rpartition(".")[0] for path in self.images)

    @cached_property
    def _paths_by_pairing_key(self) -> dict[str, list[str]]:
        paths_by_key = defaultdict(list)
        for path in self.images:
            paths_by_key[_get_pairing_key(path)].append(path)
        return paths_by_key

    def _find_sibling(self, path: str) -> tuple[str, str | None]:
        """Return the extensionless path of the sibling that `path` is named after, and the tag.

        Next to `a/1.jpg`, `a/1_mask.png` gives `("a/1", "mask")` and `a/1.png` gives `("a/1", "")`.
        If there is no such sibling, return the extensionless `path` itself, and None.
        """
        base_path = path.rpartition(".")[0]
        match = _STEM_WITH_TAG.fullmatch(base_path, base_path.rfind("/") + 1)
        if match and base_path[: match.end(1)] in self._base_path_counts:
            return base_path[: match.end(1)], re.sub(r"\d", "", match[2]).lower()
        return base_path, "" if self._base_path_counts[base_path] > 1 else None

    def _find_photo(self, mask_path: str, scheme: _NamingScheme) -> str:
        """Return the image whose name best matches that of `mask_path`, or ""."""
        base_path, tag = self._find_sibling(mask_path)
        candidates = self._paths_by_pairing_key[_get_pairing_key(f"{base_path}.")]
        if tag is not None:
            return next(
                (
                    path
                    for path in candidates
                    if path != mask_path and path.rpartition(".")[0] == base_path
                ),
                "",
            )
        photos = [
            path for path in candidates if _count_mask_words(path) < _count_mask_words(mask_path)
        ]
        photos = [path for path in photos if get_stem(path) == get_stem(mask_path)] or photos
        if len(photos) > 1 and not scheme.file_word:  # the numbering restarts in each class
            directories = set(mask_path.split("/")[:-1])
            photos = [path for path in photos if directories.intersection(path.split("/")[:-1])]
        words = set(split_words(mask_path))
        return max(photos, key=lambda path: len(words.intersection(split_words(path))), default="")

    def _has_matching_photo(self, mask_path: str, scheme: _NamingScheme) -> bool:
        """Return whether the flat image `mask_path` has a photo, by their names and pixels."""
        photo_path = self._find_photo(mask_path, scheme)
        mask_density, mask_ratio = self._measure_image(mask_path, mask_path)
        photo_density, photo_ratio = self._measure_image(photo_path, mask_path)
        photo_only_names = set(photo_path.lower().split("/")) - set(mask_path.lower().split("/"))
        # `1_mask.png`, or `masks/` next to `images/`, is conclusive even if the photo is a drawing.
        if _find_mask_word(scheme.sibling_tag or "") or (
            scheme.directory_word and photo_only_names & _PHOTO_DIRECTORY_NAMES
        ):
            return True
        min_density = max(_MIN_EDGE_DENSITY_RATIO * mask_density, _MAX_MASK_EDGE_DENSITY)
        return photo_density > min_density and bool(
            scheme.file_word or scheme.directory_word or abs(mask_ratio / photo_ratio - 1) < 0.02
        )

    def _is_flat(self, path: str) -> bool:
        return self._measure_image(path, path)[0] < _MAX_MASK_EDGE_DENSITY

    def _measure_image(self, path: str, mask_path: str) -> tuple[float, float]:
        """Return the fraction of pixels that differ from the next one, and the aspect ratio.

        Both are NaN if `path` is unreadable, which `prepare` reports. If `mask_path` has a lossy
        format, intensities near black and white are clipped, since JPEG leaves noise there.
        """
        from PIL import Image

        try:
            image = Image.open(io.BytesIO(self.tree.read_bytes(path)), formats=_PILLOW_FORMATS)
            size = min(_MAX_THUMBNAIL_SIZE, image.width), min(_MAX_THUMBNAIL_SIZE, image.height)
            thumbnail = image.resize(size, Image.Resampling.NEAREST)
            if not mask_path.lower().endswith(_LOSSLESS_SUFFIXES):
                thumbnail = thumbnail.convert("L").point(lambda value: min(max(value, 24), 231))
            pixels = memoryview(thumbnail.convert("F").tobytes()).cast("f")
        except (Image.DecompressionBombError, *_DECODE_ERRORS):
            return float("nan"), float("nan")
        return sum(map(operator.ne, pixels, pixels[1:])) / len(pixels), image.width / image.height


def _find_mask_word(name: str) -> str:
    """Return the last word of `name` that means a mask, or ""."""
    return next(filter(_MASK_WORD.fullmatch, reversed(split_words(name))), "")


def _count_mask_words(path: str) -> int:
    return sum(bool(_MASK_WORD.fullmatch(word)) for word in split_words(path))


def _get_pairing_key(path: str) -> str:
    """Return what the names of a mask and its photo share: the numbers, or else the other words."""
    stem = get_stem(path)
    numbers = re.findall(r"\d+", stem)
    return " ".join(
        numbers or (word for word in split_words(stem) if not _MASK_WORD.fullmatch(word))
    )
