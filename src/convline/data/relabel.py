"""Matching corrections to images and applying them to a manifest. The source is not modified."""

import difflib
import posixpath
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from convline.console import pluralize
from convline.data.corrections import DROP, KEEP, NEW, Correction, escape_surrogates
from convline.data.manifest import ADDED, Finding, ImageRecord, Manifest
from convline.errors import UsageError, format_names
from convline.labels import Label
from convline.names import get_natural_sort_key, normalize_name

# In the label column, these are more likely meant as an action than as a new class.
_ACTION_WORDS = (DROP, KEEP, "delete", "remove", "exclude", "skip", "null")


class CorrectionMatch(NamedTuple):
    """A correction with the images that it applies to."""

    row: Correction
    record: ImageRecord | None  # the image at the row's path, if its content is unchanged
    copies: list[ImageRecord]  # every image with that content, under any path


def match_corrections(
    rows: Sequence[Correction],
    records: Sequence[ImageRecord],
    get_candidate_paths: Callable[[str], list[str]],
) -> list[CorrectionMatch]:
    """Return the images that each of `rows` refers to, by its path and its digest.

    `get_candidate_paths` returns the record paths that a row's path may mean, the likeliest first.
    """
    candidates_by_row = [get_candidate_paths(row.path) for row in rows]
    candidate_paths = {path for paths in candidates_by_row for path in paths}
    records_by_path = {
        escape_surrogates(record.path): record
        for record in records
        if escape_surrogates(record.path) in candidate_paths
    }
    digests = {row.digest for row in rows} | {record.digest for record in records_by_path.values()}
    records_by_digest = defaultdict(list)
    for record in records:
        if record.digest and record.digest in digests:
            records_by_digest[record.digest].append(record)

    matches = []
    matched_digests = set()
    for row, paths in zip(rows, candidates_by_row, strict=True):
        path_matches = [records_by_path[path] for path in paths if path in records_by_path]
        exact_matches = [record for record in path_matches if record.digest == row.digest]
        # A row that was copied from an earlier one and given a new path has a stale digest.
        if path_matches and not exact_matches and row.digest in matched_digests:
            row = row._replace(digest="")
        matched = next(iter(exact_matches if row.digest else path_matches), None)
        if matched:
            matched_digests.add(matched.digest)
            copies = records_by_digest[matched.digest] or [matched]
        else:
            copies = records_by_digest[row.digest]
        matches.append(CorrectionMatch(row, matched, copies))
    return matches


def validate_matches(matches: Sequence[CorrectionMatch], records: Sequence[ImageRecord]) -> None:
    """Raise `UsageError` if a row has no digest and matches no image, which suggests a typo.

    A row with a digest once matched an image, so it only becomes a finding.
    """
    unmatched_paths = [
        match.row.path for match in matches if not (match.copies or match.row.digest)
    ]
    if not unmatched_paths:
        return
    file_name = normalize_name(posixpath.basename(unmatched_paths[0].replace("\\", "/")))
    similar_paths = [
        record.path
        for record in records
        if normalize_name(posixpath.basename(record.path)) == file_name
    ]
    raise UsageError(
        f"corrections.csv names {format_names(unmatched_paths)}, but there is no such image. "
        + (f"Did you mean {format_names(similar_paths, 3)}? " if similar_paths else "")
        + "`path` must be absolute, or relative to data.source or data.unlabelled."
    )


def apply_corrections(
    manifest: Manifest, matches: Sequence[CorrectionMatch], renames: Mapping[str, str | None]
) -> Manifest:
    """Return `manifest` with images relabelled, dropped or added, and a finding for each.

    Of two rows for one image, the later takes precedence. `renames` is `data.classes`.
    """
    matched_paths = {record.path for match in matches for record in match.copies}
    labelled_paths = {record.path for record in manifest.records if record.path in matched_paths}
    new_labels, findings = _collect_new_labels(manifest, matches, renames, labelled_paths)

    records = [record for record in manifest.records if record not in new_labels]
    uncorrected_records = []
    for record, label in new_labels.items():
        if record.path not in labelled_paths:
            if label is not None:
                records.append(record._replace(label=label, split=record.split or ADDED))
                findings.append(Finding(record.path, "added", f"as '{label}'"))
        elif label is None:
            uncorrected_records.append(record)
            findings.append(Finding(record.path, "dropped", f"was '{record.label}'"))
        else:
            records.append(record._replace(label=label))
            if label != record.label:
                uncorrected_records.append(record)
                findings.append(
                    Finding(record.path, "relabelled", f"'{record.label}' to '{label}'")
                )

    added_paths = {finding.path for finding in findings if finding.kind == "added"}
    findings += [finding for finding in manifest.findings if finding.path not in added_paths]
    return _update_classes(
        replace(
            manifest,
            records=sorted(records),
            findings=sorted(findings),
            uncorrected_records=sorted(uncorrected_records),
        )
    )


def _collect_new_labels(
    manifest: Manifest,
    matches: Sequence[CorrectionMatch],
    renames: Mapping[str, str | None],
    labelled_paths: set[str],
) -> tuple[dict[ImageRecord, Label | None], list[Finding]]:
    """Return each corrected image's label (None to drop it), and a finding for each unused row."""
    resolver = _LabelResolver(manifest, renames, [match.row for match in matches])
    excluded_paths = manifest.excluded_paths
    new_labels: dict[ImageRecord, Label | None] = {}
    findings = []
    for row, record, copies in matches:
        if row.action == KEEP:
            continue
        usable_copies = [copy for copy in copies if copy.path not in excluded_paths]
        if not usable_copies:
            reason = "its image is excluded" if copies else "no image has its digest any more"
            findings.append(Finding(row.path, "correction_unused", reason))
            continue
        label = resolver.resolve_label(row)
        if label is None:
            affected = [record] if record else usable_copies
        else:  # identical files must have the same label, but only one of them need be added
            labelled_copies = [copy for copy in usable_copies if copy.path in labelled_paths]
            affected = labelled_copies or [record if record in usable_copies else usable_copies[0]]
        new_labels |= dict.fromkeys(affected, label)
    return new_labels, findings


class _LabelResolver:
    """Maps the label text of corrections to classes, and registers new classes."""

    def __init__(
        self, manifest: Manifest, renames: Mapping[str, str | None], rows: Sequence[Correction]
    ) -> None:
        self._is_multi_label = manifest.is_multi_label
        # All three are keyed by normalized name.
        self._classes = {normalize_name(name): name for name in manifest.classes}
        self._renames = {normalize_name(old): new for old, new in renames.items()}
        self._declared_classes = {
            normalize_name(name)
            for row in rows
            if row.action == NEW
            for name in Label.parse(row.label, manifest.is_multi_label).present
        }

    def resolve_label(self, row: Correction) -> Label | None:
        """Return the label that `row` assigns, or None if it drops the image."""
        if row.action == DROP:
            return None
        present, unknown = (
            list(filter(None, (self._resolve_class(name, row) for name in names)))
            for names in Label.parse(row.label, self._is_multi_label)
        )
        return Label.from_names(present, unknown) if present or self._is_multi_label else None

    def _resolve_class(self, name: str, row: Correction) -> str | None:
        """Return the class that `name` refers to, or None if `data.classes` drops it."""
        if normalize_name(name) not in self._classes:
            name = self._renames.get(normalize_name(name), name) or ""
        key = normalize_name(name)
        if key and key not in self._classes:
            if key not in self._declared_classes:
                self._validate_new_class(name, row)
            self._classes[key] = unicodedata.normalize("NFC", name).strip()
        return self._classes.get(key)

    def _validate_new_class(self, name: str, row: Correction) -> None:
        """Raise `UsageError` if `name` looks like a misspelled class, or like an action."""
        close_matches = difflib.get_close_matches(normalize_name(name), self._classes, 1, 0.75)
        if close_matches:
            hint = f"Did you mean '{self._classes[close_matches[0]]}'?"
        elif normalize_name(name) in _ACTION_WORDS:
            remedy = "set `action` to drop" if self._is_multi_label else "leave its label empty"
            hint = f"To drop it, {remedy}."
        else:
            return
        raise UsageError(
            f"corrections.csv labels {row.path} as '{name}', which is not a class. {hint} "
            "To create a class, write new in a column called `action`."
        )


def _update_classes(manifest: Manifest) -> Manifest:
    """Return `manifest` with exactly the classes that its records have.

    Corrections can create a class, or remove the last image of one.
    """
    label_counts = Counter(record.label for record in manifest.records)
    class_counts: Counter[str] = Counter()
    for label, count in label_counts.items():
        class_counts.update(dict.fromkeys(label.present, count))
    # A class that was removed must not remain as an unknown one.
    pruned_labels = {
        label: Label.from_names(label.present, class_counts.keys() & label.unknown)
        for label in label_counts
        if not class_counts.keys() >= set(label.unknown)
    }
    records = [
        record._replace(label=pruned_labels[record.label])
        if record.label in pruned_labels
        else record
        for record in manifest.records
    ]
    new_classes = sorted(class_counts.keys() - set(manifest.classes), key=get_natural_sort_key)
    notes = [
        f"corrections.csv creates the class '{name}', with "
        f"{pluralize(class_counts[name], 'image')}."
        for name in new_classes
    ]
    return replace(
        manifest,
        classes=sorted(class_counts, key=get_natural_sort_key),
        records=records,
        notes=[*manifest.notes, *notes],
    )
