"""Open a data source and read it into a `Manifest`.

The steps, and the modules that implement them:

1. List the files, and classify them as images, masks, excluded or other (`file_listing`).
2. Detect the label source: the image paths, or label tables (`_detect_labels`, `table_discovery`).
3. Read the labels into a `SourceIndex` (`class_directories`, `patterns` or `table_labels`).
4. Apply side tables, which provide splits and groups but not the labels (`table_discovery`).
5. Resolve the splits and the classes (`SourceIndex`, `convline.data.classes`).

A table passes through `table_formats`, `table_parser`, `column_roles`, `label_cells` and
`table_labels`, in that order. `image_locator` maps its path cells to files.
"""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from convline.console import pluralize
from convline.data.classes import resolve_labels
from convline.data.manifest import Finding, Manifest, SourceIndex
from convline.data.settings import AmbiguousSourceError, DataSettings, format_override
from convline.data.sources.archives import is_archive, open_image_tree, validate_name_encoding
from convline.data.sources.class_directories import read_directory_labels
from convline.data.sources.file_listing import get_conversion_hint, list_source_files
from convline.data.sources.image_locator import ImageLocator
from convline.data.sources.patterns import apply_group_pattern, read_pattern_labels
from convline.data.sources.table_discovery import (
    apply_side_tables,
    apply_table_splits,
    compare_with_directories,
    discover_tables,
    find_held_out_tables,
    find_table_names,
    read_best_table,
)
from convline.data.sources.table_labels import LabelTable, read_table_labels
from convline.data.sources.table_parser import parse_table
from convline.errors import UsageError, format_names
from convline.storage.cache import DirectoryCache
from convline.storage.filesystem import TABLE_SUFFIXES, FileTree, ZipTree


@dataclass(frozen=True)
class Source:
    """A tree of image files, and the settings that say how it is labelled."""

    tree: FileTree
    table: Path | None  # `data.source`, if that is a label table
    settings: DataSettings
    unlabelled_prefix: str | None = None  # the prefix of the paths inside `data.unlabelled`

    def build_manifest(self) -> Manifest:
        """Return the labelled images, sorted by path and without digests, and the findings.

        `validate_trainable` checks separately that there are enough classes to train on.
        """
        index = self.build_index()
        if self.settings.group_pattern and self.settings.group_pattern != "auto":
            apply_group_pattern(index, self.settings.group_pattern)
        index.resolve_splits(self.settings.keep_splits)
        classes, records = resolve_labels(index, self.settings)
        return Manifest(
            classes,
            records,
            findings=sorted(
                finding
                for finding in index.findings
                if not (
                    finding.kind in ("no_label", "no_row") and self._is_unlabelled(finding.path)
                )
            ),
            size=None,
            is_multi_label=index.tags is not None,
            notes=index.notes,
            unlabelled_rows=index.unlabelled_rows,
        )

    def build_index(self) -> SourceIndex:
        """Return every labelled image, before `data.classes` renames or drops any class.

        Undecoded archive names and unsupported file formats are reported in preference to the
        errors that they cause.
        """
        files = list_source_files(self.tree, self.settings)
        try:
            if not (files.images or self.table):
                raise UsageError(f"There are no images in {self.tree.original_path}.")
            index = self._read_labels(ImageLocator(files, self.settings))
        except UsageError:
            validate_name_encoding(self.tree)
            files.validate_formats()
            raise
        # A mask that a table lists as an image is used, so it gets no finding.
        used_paths = {row.path for row in index.records} if index.tables else set()
        index.findings += files.report_skipped_images(used_paths)
        if index.tables:
            known_paths = used_paths | {finding.path for finding in index.findings}
            index.findings += [
                Finding(path, "no_row", "not in the label table")
                for path in files.images
                if path not in known_paths
            ]
        labels = {row.label for row in index.records}
        # An undecoded name matters only if it is a class, or if a table row fails to match it.
        if not "".join(labels).isascii() or any(item.kind == "no_file" for item in index.findings):
            validate_name_encoding(self.tree)
        if len(labels) < 2 and not index.tags:
            files.validate_formats()
        masks = [finding.path for finding in index.findings if finding.kind == "mask"]
        if masks:
            index.notes.append(
                f"Skipped {pluralize(len(masks), 'segmentation mask')}, such as {min(masks)}."
            )
        return index

    def _is_unlabelled(self, path: str) -> bool:
        """Return whether `path` is inside `data.unlabelled`."""
        return self.unlabelled_prefix is not None and path.startswith(self.unlabelled_prefix)

    def _read_labels(self, locator: ImageLocator) -> SourceIndex:
        """Read the tables that `data.source` or `data.tables` names, or else detect the labels."""
        if self.table:
            return self._read_source_table(self.table, locator)
        if self.settings.images is not None:
            raise UsageError("data.images has no effect unless data.source is a label table.")
        if self.settings.tables == "auto" or not self.settings.tables:
            return self._detect_labels(locator)
        missing_names = [name for name in self.settings.tables if name not in locator.files.others]
        if missing_names:
            raise UsageError(
                f"data.tables names {format_names(missing_names)}, but the source's tables are: "
                f"{format_names(find_table_names(locator.files.others), 12) or 'none'}."
            )
        contents = {name: self.tree.read_bytes(name) for name in self.settings.tables}
        return self._read_selected_tables(contents, locator)

    def _detect_labels(self, locator: ImageLocator) -> SourceIndex:
        """Read the labels from the paths if they give classes, and otherwise from the best table.

        The remaining tables are applied as side tables.
        """
        settings, files = self.settings, locator.files
        index, path_error = SourceIndex(), None
        try:
            index = self._read_path_labels(files.images)
        except AmbiguousSourceError as error:
            path_error = error
        needs_table = (
            len({row.label for row in index.records}) < 2
            or settings.columns.label != "auto"
            or settings.multi_label is True
        )
        table_names = find_table_names(files.others) if settings.tables == "auto" else []
        tables, errors = discover_tables(table_names, locator, needs_table)
        parsed_names = [name for item in tables for name in item.table.file_names]
        candidates = [
            item for item in tables if item.may_have_labels and not settings.path_label_key
        ]
        if needs_table and candidates:
            index = read_best_table(candidates, tables, path_error)
            tables = [item for item in tables if item.table.file_names != index.tables]
            files = replace(files, others=table_names)  # as for a selected table, report no others
        elif needs_table and errors:
            raise errors[0]
        elif path_error:
            raise path_error
        else:
            compare_with_directories(index, candidates, tables)
        index.notes += [f"A table was not read. {error}" for error in errors[:3]]
        index.findings += files.report_other_files(parsed_names)
        apply_side_tables(index, tables, table_names, settings)
        if not index.tables and any(column not in ("auto", None) for _, column in settings.columns):
            raise UsageError("data.columns has no effect when labels come from the paths.")
        return index

    def _read_path_labels(self, image_paths: list[str]) -> SourceIndex:
        """Read the labels with `data.label_pattern`, or else from the class directories."""
        if self.unlabelled_prefix:
            image_paths = [path for path in image_paths if not self._is_unlabelled(path)]
        if self.settings.label_pattern and self.settings.label_level:
            raise UsageError("data.label_level has no effect when data.label_pattern is set.")
        is_archive_tree = isinstance(self.tree, ZipTree)
        if self.settings.label_pattern:
            return read_pattern_labels(image_paths, self.settings.label_pattern, is_archive_tree)
        return read_directory_labels(image_paths, self.settings, is_archive_tree)

    def _read_source_table(self, table_path: Path, locator: ImageLocator) -> SourceIndex:
        """Read the table that `data.source` names, with those that `data.tables` adds."""
        extra_names = [] if self.settings.tables == "auto" else self.settings.tables
        contents = {}
        for path in dict.fromkeys(
            [table_path, *(table_path.parent / name for name in extra_names)]
        ):
            if not path.is_file():
                raise UsageError(f"data.tables names {path}, which does not exist.")
            if path.name in contents:
                raise UsageError(
                    "data.source and data.tables include tables with the same file name. To read "
                    "them, set data.source to the directory that contains them."
                )
            contents[path.name] = path.read_bytes()
        index = self._read_selected_tables(contents, locator)
        held_out_names = find_held_out_tables(table_path) if self.settings.tables == "auto" else []
        if held_out_names and table_path.name not in held_out_names:
            index.notes.append(
                f"Not read: {format_names(held_out_names)}, in the same directory. To hold those "
                f"images out, add {format_override('tables', held_out_names)}"
            )
        return index

    def _read_selected_tables(
        self, contents: dict[str, bytes], locator: ImageLocator
    ) -> SourceIndex:
        """Read the files in `contents` as one table. Those with one column only give the splits."""
        tables = [parse_table(name, content, locator) for name, content in contents.items()]
        file_lists = [table for table in tables if len(table.columns) == 1]
        data_tables = [table for table in tables if len(table.columns) > 1]
        label_table = LabelTable.from_tables(data_tables or file_lists, locator)
        path_label_key = self.settings.path_label_key
        if path_label_key and self.table and label_table.roles.labels:
            raise UsageError(
                f"data.{path_label_key} has no effect when labels come from a label table."
            )
        if label_table.roles.ambiguity and not path_label_key:
            raise label_table.roles.ambiguity
        has_labels = label_table.roles.labels and not path_label_key
        index = read_table_labels(label_table) if has_labels else label_table.unlabelled_index
        if not index.records:
            raise UsageError(
                f"No row of {format_names(index.tables)} has both a label and an image in "
                f"{self.tree.original_path}: "
                f"{format_names((finding.path for finding in index.findings), 3)}. "
                "Check data.columns, or set data.images to the image directory, relative to the "
                "table, as in data.images=../images"
            )
        if not has_labels:
            rows = {row.path: row for row in index.records}
            path_index = self._read_path_labels(list(rows))
            if len({row.label for row in path_index.records}) < 2 and label_table.table.header:
                raise UsageError(f"No column is left for data.columns.label. {index.notes[0]}")
            index.records = [rows[row.path]._replace(label=row.label) for row in path_index.records]
            index.findings += path_index.findings
            index.notes += path_index.notes
            index.add_unlabelled_rows(rows.values())
        if data_tables and file_lists:
            apply_table_splits(
                index, [LabelTable.from_tables(file_lists, locator).unlabelled_index]
            )
        return index


def open_source(path: Path, settings: DataSettings, cache: DirectoryCache) -> Source:
    """Open the directory, archive or label table at `path`. `cache` stores unpacked archives."""
    if not path.exists():
        raise UsageError(f"data.source does not exist: {path}")
    if path.is_dir() or is_archive(path):
        return Source(open_image_tree(path, settings.zip_encoding, cache), None, settings)
    if not path.name.lower().endswith(TABLE_SUFFIXES):
        raise UsageError(
            "data.source is not a directory, a zip or tar archive, or a CSV, TSV, JSON or xlsx "
            f"table: {path}. {get_conversion_hint(path.name)}".rstrip()
        )
    images_path = path.parent / os.path.expanduser(settings.images or "")
    if not images_path.exists():
        raise UsageError(f"data.images does not exist: {images_path}")
    return Source(open_image_tree(images_path, settings.zip_encoding, cache), path, settings)
