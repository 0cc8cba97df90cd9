"""Summarizing the findings of data preparation, for the terminal and the report."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import compress

import numpy as np

from convline.console import pluralize
from convline.data.dataset import Dataset
from convline.data.manifest import SPLIT_NAMES, TEST, Finding, Manifest
from convline.data.prepare import PreparedData
from convline.data.settings import DataSettings
from convline.data.splits import compute_group_hashes, is_in_test_range
from convline.data.votes import LABEL_DISAGREEMENT, LABEL_TIE
from convline.schema import Record

# The key in `AuditSummary.findings` for near duplicates whose labels differ. It is stored.
CONFLICTING_NEAR_DUPLICATES = "twins"

# For each kind of finding: the noun that is counted, and the action that was taken.
_FINDING_DESCRIPTIONS = {
    "unreadable": ("file", "skipped: unreadable"),
    "not_an_image": ("file", "skipped: not an image"),
    "empty_folder": ("path", "skipped: a directory with no images"),
    "excluded": ("image", "excluded by data.exclude"),
    "mask": ("segmentation mask", "skipped"),
    "no_label": ("image", "skipped: no label"),
    "no_row": ("image", "skipped: no row in the table"),
    "no_file": ("row", "skipped: no such image"),
    "no_split": ("image", "skipped: in none of the splits"),
    "no_group": ("image", "kept, but in no group"),
    LABEL_TIE: ("image", "skipped until `convline review` decides: the annotators' votes are tied"),
    LABEL_DISAGREEMENT: ("image", "labelled by majority vote: the annotators disagree"),
    "class_merged": ("label", "merged or renamed"),
    "class_dropped": ("label", "dropped"),
    "relabelled": ("image", "relabelled by corrections.csv"),
    "dropped": ("image", "dropped by corrections.csv"),
    "added": ("image", "newly labelled by corrections.csv"),
    "correction_unused": ("correction", "not applied: the image is missing, changed or excluded"),
    "label_conflict": ("image", "excluded from training: same pixels, different labels"),
    "leak": ("image", "dropped for data leakage: a duplicate or its group is in a held-out split"),
    "duplicate": ("exact duplicate", "kept in the same split as the original"),
    "near_duplicate": ("near duplicate", "kept"),
}
_CORRECTION_KINDS = ("relabelled", "dropped", "added")
_MAX_CLASS_ROWS = 20
_MAX_EXAMPLES_PER_KIND = 4


class AuditSummary(Record):
    """The counts, descriptions and examples of one data audit."""

    manifest: str  # the manifest's fingerprint
    median_shape: tuple[int, int]  # (width, height)
    findings: dict[str, str]  # a description for each kind of finding
    pairs: list[tuple[str, str, str]]  # examples of duplicates: (kind, path, related path)
    conflicting_near_duplicates: list[tuple[str, str]]  # near duplicates whose labels differ
    groups: str | None  # a description of the groups inferred from the paths
    groups_may_leak: bool  # whether groups are suspected, but not used for splitting
    group_pattern_indices: tuple[int, ...]  # into GROUP_NAME_PATTERNS
    notes: list[str]  # on how the source was read
    corrections: dict[str, int]  # image counts: relabelled, dropped, added, and in_test of those


def build_audit_summary(
    prepared: PreparedData, findings: list[Finding], manifest: Manifest, settings: DataSettings
) -> AuditSummary:
    """Count and describe `findings`, and select examples of the duplicates among them."""
    counts = Counter(finding.kind for finding in findings)
    correction_counts = {kind: counts[kind] for kind in _CORRECTION_KINDS}
    correction_counts["in_test"] = _count_test_corrections(prepared, findings, manifest, settings)
    descriptions = {
        kind: f"{pluralize(counts[kind], noun)} {action}"
        for kind, (noun, action) in _FINDING_DESCRIPTIONS.items()
        if counts[kind]
    }
    conflicting_pairs = _find_conflicting_near_duplicates(findings, prepared)
    if conflicting_pairs:
        descriptions[CONFLICTING_NEAR_DUPLICATES] = (
            f"{pluralize(len(conflicting_pairs), 'image')} with another label than a near duplicate"
        )
    groups = prepared.inferred_groups
    return AuditSummary(
        manifest=manifest.fingerprint,
        notes=[*manifest.notes, *_describe_corrections(correction_counts, prepared)],
        corrections=correction_counts,
        median_shape=prepared.dataset.original_size[::-1],
        findings=descriptions,
        pairs=_select_example_pairs(findings, set(conflicting_pairs)),
        conflicting_near_duplicates=conflicting_pairs,
        groups=str(groups) if groups else None,
        groups_may_leak=bool(groups and not groups.is_confirmed),
        group_pattern_indices=groups.pattern_indices if groups else (),
    )


def format_audit_summary(dataset: Dataset, summary: AuditSummary) -> str:
    """Return the terminal output: notes, class counts, input size, groups, and findings last."""
    lines = [
        *summary.notes,
        *_format_class_counts(dataset),
        *_describe_input(dataset),
        summary.groups,
        *(f"{description}." for description in summary.findings.values()),
    ]
    return "\n".join(filter(None, lines))


def _format_class_counts(dataset: Dataset) -> list[str]:
    """Return the lines of a table with a row for each class and a column for each split."""
    counts = dataset.count_by_class_and_split()
    rows = list(zip(dataset.classes, counts.tolist(), strict=True))
    if len(rows) > _MAX_CLASS_ROWS:
        omitted = counts[_MAX_CLASS_ROWS - 1 :]
        rows[_MAX_CLASS_ROWS - 1 :] = [(f"({len(omitted)} more)", omitted.sum(axis=0).tolist())]
    rows.append(("(all)", np.bincount(dataset.splits).tolist()))
    return [
        "".join(f"{split_name:>9}" for split_name in SPLIT_NAMES),
        *("".join(f"{count:>9,}" for count in row) + f"  {name}" for name, row in rows),
    ]


def _describe_input(dataset: Dataset) -> Iterator[str]:
    """Yield sentences on how images are resized, and how their intensities are rescaled."""
    height, width = dataset.original_size
    input_height, input_width = dataset.input_spec.size
    scale = max(height / input_height, width / input_width)
    scaling = f"downscaled {scale:.1f}x" if scale > 1.05 else "not downscaled"
    yield (
        f"Images of typically {width}x{height} are resized to {input_width}x{input_height} "
        f"({scaling})."
    )
    if dataset.input_spec.is_high_bit_depth and dataset.input_spec.intensity_range:
        black, white = dataset.input_spec.intensity_range
        yield (
            f"In 16-bit and float images, {black:g} maps to black and {white:g} to white "
            "(data.levels)."
        )


def _count_test_corrections(
    prepared: PreparedData, findings: list[Finding], manifest: Manifest, settings: DataSettings
) -> int:
    """Return how many corrections relabel, add or drop a test image.

    Dropped images count too, since dropping a hard test image raises the score as relabelling does.
    """
    corrected_paths = [finding.path for finding in findings if finding.kind in _CORRECTION_KINDS]
    if not corrected_paths:
        return 0
    test_paths = {prepared.records[index].path for index in prepared.dataset.get_indices(TEST)}
    dropped_paths = {finding.path for finding in findings if finding.kind == "dropped"}
    dropped = [record for record in manifest.uncorrected_records if record.path in dropped_paths]
    if any(record.split == "test" for record in manifest.records):
        test_paths |= {record.path for record in dropped if record.split == "test"}
    elif not prepared.uses_inferred_groups:  # so a record alone determines its split
        unassigned = [record for record in dropped if record.split != "val"]
        hashes = compute_group_hashes(unassigned, np.arange(len(unassigned)), settings.split_seed)
        is_test = is_in_test_range(hashes, settings.split_shares)
        test_paths |= {record.path for record in compress(unassigned, is_test)}
    return sum(path in test_paths for path in corrected_paths)


def _describe_corrections(counts: dict[str, int], prepared: PreparedData) -> list[str]:
    """Return a note on the corrections, or no note if there are none."""
    total = sum(counts[kind] for kind in _CORRECTION_KINDS)
    if not total:
        return []
    test_count = f"{counts['in_test']:,}" if counts["in_test"] else "none"
    note = (
        f"corrections.csv makes {pluralize(total, 'correction')}, "
        f"{test_count} of them to test labels"
    )
    if counts["dropped"] and prepared.uses_inferred_groups:
        note += ", though a dropped image may have been in a test group"
    return [f"{note}."]


def _find_conflicting_near_duplicates(
    findings: list[Finding], prepared: PreparedData
) -> list[tuple[str, str]]:
    """Return the path pairs of near duplicates whose labels differ.

    Such a pair is either a label error or a small defect, which only a person can tell apart.
    """
    labels = {record.path: record.label for record in prepared.records}
    pairs = (
        (finding.path, finding.related_path)
        for finding in findings
        if finding.kind == "near_duplicate"
    )
    return sorted(
        pair for pair in pairs if len({labels[path] for path in pair if path in labels}) > 1
    )


def _select_example_pairs(
    findings: list[Finding], conflicting_pairs: set[tuple[str, str]]
) -> list[tuple[str, str, str]]:
    """Return (kind, path, related path) for the first few duplicates of each kind."""
    pairs_by_kind = defaultdict(list)
    for path, kind, _, related_path in sorted(findings):
        if related_path:
            caption = (
                f"{kind}, another label" if (path, related_path) in conflicting_pairs else kind
            )
            pairs_by_kind[caption].append((caption, path, related_path))
    return [pair for pairs in pairs_by_kind.values() for pair in pairs[:_MAX_EXAMPLES_PER_KIND]]
