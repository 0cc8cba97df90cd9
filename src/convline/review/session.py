"""Load the review queues from the last run, and record the decisions on them.

Decisions are stored only in `corrections.csv`, so every browser tab and server sees them all.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, permutations
from typing import NamedTuple, Self

from convline.data.audit import AuditSummary
from convline.data.corrections import DROP, KEEP, NEW, Correction, escape_surrogates
from convline.data.dataset import Dataset
from convline.data.manifest import Finding, ImageRecord, Manifest, fill_digests
from convline.data.votes import LABEL_TIE, get_vote_counts
from convline.errors import ConvlineError, UsageError
from convline.images import InputSpec
from convline.labels import Label
from convline.names import normalize_name
from convline.project import artifacts
from convline.project.paths import ProjectPaths
from convline.project.scan import open_corrections
from convline.project.sources import open_project_tree
from convline.storage.filesystem import UNLABELLED_PREFIX, FileTree

_MAX_EXAMPLES_PER_CLASS = 4
_MAX_CLASS_NAME_LENGTH = 200


class ReviewItem(NamedTuple):
    """One image to decide on. Several `files` are exact duplicates with different labels."""

    files: tuple[ImageRecord, ...]
    label: Label | None  # None for an unlabelled image
    suggested: Label
    confidence: float | None = None  # of the model, in `suggested`
    in_test: bool = False
    is_ood: bool = False  # if so, `suggested` is meaningless
    near_duplicate: ImageRecord | None = None  # whose label is `suggested`
    votes: str = ""  # if annotators disagree, such as `cat: 2, dog: 1`

    @property
    def digest(self) -> str:
        return self.files[0].digest


@dataclass(frozen=True)
class ReviewData:
    """The items that the last run left to review, and what is needed to show them."""

    queues: dict[str, list[ReviewItem]]  # by name, each with its most useful items first
    items_by_digest: dict[str, ReviewItem]
    classes: list[str]
    is_multi_label: bool
    example_digests: dict[str, list[str]]  # of some training images of each class
    paths_by_digest: dict[str, str]  # of every image that the page may request
    tree: FileTree
    input_spec: InputSpec

    @classmethod
    def load(cls, project: ProjectPaths) -> Self:
        """Read the outputs of the last run. Raise `UsageError` if it has not prepared the data."""
        required = (artifacts.MANIFEST, artifacts.UNLABELLED_MANIFEST, artifacts.LABEL_CONFLICTS)
        if not all(artifact.exists(project) for artifact in required):
            raise UsageError("There is nothing to review yet. Run `dvc repro` first.")
        dataset = artifacts.DATASET.load(project, Dataset)
        is_multi_label = dataset.task.is_multi_label
        manifest, unlabelled_manifest = (
            Manifest.load(artifact.get_path(project))
            for artifact in (artifacts.MANIFEST, artifacts.UNLABELLED_MANIFEST)
        )
        labelled, unlabelled = (
            {escape_surrogates(record.path): record for record in records}
            for records in (manifest.records, unlabelled_manifest.records)
        )
        tree = open_project_tree(project)
        splits = {row["path"]: row["split"] for row in _read_rows(project, artifacts.SPLITS)}
        conflicts = _index_by_digest(
            chain(
                _load_duplicate_conflicts(project, labelled, splits),
                _load_near_duplicate_conflicts(project, labelled, splits),
                _load_ties(project, manifest, tree),
                _load_disagreements(manifest, labelled, splits),
            )
        )
        suspects = _index_by_digest(_load_label_issues(project, labelled, is_multi_label))
        queues = {
            "suspects": [item for digest, item in suspects.items() if digest not in conflicts],
            "conflicts": list(conflicts.values()),
            "unlabelled": list(_load_unlabelled_items(project, unlabelled, is_multi_label)),
        }
        items = {item.digest: item for item in chain(*queues.values())}
        examples = _select_examples(
            record
            for path, record in labelled.items()
            if splits.get(path) == "train" and record.digest not in items
        )
        visible_records = chain(
            (item.files[0] for item in items.values()),
            (item.near_duplicate for item in items.values() if item.near_duplicate),
            *examples.values(),
        )
        return cls(
            queues=queues,
            items_by_digest=items,
            classes=dataset.classes,
            is_multi_label=is_multi_label,
            example_digests={
                name: [record.digest for record in records] for name, records in examples.items()
            },
            paths_by_digest={record.digest: record.path for record in visible_records},
            tree=tree,
            input_spec=dataset.input_spec,
        )


class ReviewSession:
    """List the undecided items of a project, and save and undo decisions."""

    def __init__(self, project: ProjectPaths) -> None:
        self.project = project
        self._corrections = open_corrections(project)
        self._corrections.read_rows()  # reject a malformed file before the user starts work
        self._output_mtimes = self._get_output_mtimes()
        self.data = ReviewData.load(project)

    def reload_if_stale(self) -> None:
        """Reload `data` if another run has finished. During a run, its outputs are missing."""
        mtimes = self._get_output_mtimes()
        if mtimes != self._output_mtimes and all(mtimes):
            with suppress(ConvlineError, OSError):
                self.data = ReviewData.load(self.project)
                self._output_mtimes = mtimes

    def list_classes(self) -> list[str]:
        """Return the last run's classes, then any added since, so that shortcut keys are stable."""
        names = {normalize_name(name): name for name in self.data.classes}
        rows = self._corrections.read_rows()
        for text in dict.fromkeys(row.label for row in rows if row.action == NEW):
            for name in Label.parse(text, self.data.is_multi_label).present:
                names.setdefault(normalize_name(name), name)
        return list(names.values())

    def list_open_items(self) -> dict[str, list[ReviewItem]]:
        """Return the undecided items of each queue, by its name."""
        is_open = _make_open_filter(self._corrections.read_rows())
        return {name: list(filter(is_open, items)) for name, items in self.data.queues.items()}

    def save_decisions(self, labels: Mapping[str, str | None]) -> list[Correction]:
        """Save a label for each digest, or drop its image for None, and return the new rows.

        An item that was already decided, as in another tab, is skipped.
        """
        items = self.data.items_by_digest
        with self._corrections.edit_rows() as rows:
            is_open = _make_open_filter(rows)
            corrected_digests = {row.digest for row in rows}
            new_rows = [
                row
                for digest, text in labels.items()
                if digest in items and is_open(items[digest])
                for row in self._build_corrections(items[digest], text, corrected_digests)
            ]
            rows.extend(new_rows)
        return new_rows

    def undo_decisions(self, saved_rows: Sequence[Correction]) -> None:
        """Remove the last occurrence of each of `saved_rows`, ignoring the user's extra columns."""
        remaining = {row[:4] for row in saved_rows}
        with self._corrections.edit_rows() as rows:
            for index in reversed(range(len(rows))):
                if rows[index][:4] in remaining:
                    remaining.remove(rows.pop(index)[:4])

    def _build_corrections(
        self, item: ReviewItem, label_text: str | None, corrected_digests: set[str]
    ) -> Iterator[Correction]:
        """Yield a row for each file of `item`.

        A file in `corrected_digests` never gets `keep`, which would leave its earlier row in force.
        """
        label = Label() if label_text is None else self._parse_label(label_text)
        action = DROP if label_text is None else ""
        if set(map(normalize_name, label.present)) - set(map(normalize_name, self.data.classes)):
            action = NEW
        for file in item.files:
            is_unchanged = action != DROP and item.label is not None and label == file.label
            file_action = KEEP if is_unchanged and file.digest not in corrected_digests else action
            yield Correction(escape_surrogates(file.path), str(label), file_action, file.digest)

    def _parse_label(self, text: str) -> Label:
        """Return the label in `text`. Raise `UsageError` for an invalid new class name."""
        label = Label.parse(text.strip(), self.data.is_multi_label)
        if not (label.present or self.data.is_multi_label):
            raise UsageError("A label cannot be empty.")
        for name in {*label.present, *label.unknown}.difference(self.data.classes):
            if len(name) > _MAX_CLASS_NAME_LENGTH or not name.isprintable():
                raise UsageError(
                    f"A class name must be at most {_MAX_CLASS_NAME_LENGTH} printable characters, "
                    f"got {name[:40]!r} ({len(name)} characters)."
                )
        return label

    def _get_output_mtimes(self) -> list[int]:
        """Return the modification times of a run's last outputs, with 0 for a missing file."""
        paths = (a.get_path(self.project) for a in (artifacts.LABELLING_QUEUE, artifacts.REPORT))
        return [path.stat().st_mtime_ns if path.exists() else 0 for path in paths]


def _make_open_filter(rows: Sequence[Correction]) -> Callable[[ReviewItem], bool]:
    """Return a predicate for the items that `rows` leave undecided.

    A row without a digest, as one written by hand, is matched by its path.
    """
    decided_digests = {row.digest for row in rows}
    decided_paths = {row.path.removeprefix(UNLABELLED_PREFIX) for row in rows if not row.digest}
    changed_digests = {row.digest for row in rows if row.action != KEEP}

    def is_open(item: ReviewItem) -> bool:
        if item.near_duplicate and item.near_duplicate.digest in changed_digests:
            return False  # accepting the suggestions of both would swap their labels
        return not all(
            file.digest in decided_digests
            or file.path.removeprefix(UNLABELLED_PREFIX) in decided_paths
            for file in item.files
        )

    return is_open


def _read_rows(project: ProjectPaths, table: artifacts.TableArtifact) -> Iterable[dict[str, str]]:
    """Return the rows of `table`, or none if the run stopped before writing it."""
    return table.load(project) if table.exists(project) else ()


def _index_by_digest(items: Iterable[ReviewItem]) -> dict[str, ReviewItem]:
    """Return the first item of each digest, in order."""
    items_by_digest: dict[str, ReviewItem] = {}
    for item in items:
        items_by_digest.setdefault(item.digest, item)
    return items_by_digest


def _load_label_issues(
    project: ProjectPaths, records: dict[str, ImageRecord], is_multi_label: bool
) -> Iterator[ReviewItem]:
    """Yield the suspected label errors whose label has not changed since.

    Test images are excluded: correcting only those that the model flags would inflate its score.
    """
    for row in _read_rows(project, artifacts.LABEL_ISSUES):
        record = records.get(row["path"])
        if record and str(record.label) == row["label"] and row["split"] != "test":
            yield ReviewItem((record,), record.label, Label.parse(row["suggested"], is_multi_label))


def _load_duplicate_conflicts(
    project: ProjectPaths, records: dict[str, ImageRecord], splits: dict[str, str]
) -> Iterator[ReviewItem]:
    """Yield one item for each set of exact duplicates with different labels.

    The suggestion is a duplicate's label, not the model's, so test images are included.
    """
    for duplicate_paths in artifacts.LABEL_CONFLICTS.load(project):
        paths = [path for path in map(escape_surrogates, duplicate_paths) if path in records]
        files = tuple(records[path] for path in paths)
        labels = list(dict.fromkeys(file.label for file in files))
        if len(labels) > 1:
            in_test = any(splits.get(path) == "test" for path in paths)
            yield ReviewItem(files, labels[0], labels[1], in_test=in_test)


def _load_near_duplicate_conflicts(
    project: ProjectPaths, records: dict[str, ImageRecord], splits: dict[str, str]
) -> Iterator[ReviewItem]:
    """Yield two items for each pair, since either label may be wrong, or neither."""
    for pair in artifacts.AUDIT_SUMMARY.load(project, AuditSummary).conflicting_near_duplicates:
        for path, other_path in permutations(map(escape_surrogates, pair)):
            record, other = records.get(path), records.get(other_path)
            if record and other and record.label != other.label:
                in_test = splits.get(path) == "test"
                yield ReviewItem(
                    (record,), record.label, other.label, in_test=in_test, near_duplicate=other
                )


def _load_ties(project: ProjectPaths, manifest: Manifest, tree: FileTree) -> Iterator[ReviewItem]:
    """Yield an unlabelled item for each image whose annotators' votes are tied."""
    ties = [finding for finding in manifest.findings if finding.kind == LABEL_TIE]
    records = [ImageRecord(finding.path, Label()) for finding in ties]
    fill_digests(records, tree, project.get_digest_cache_path(tree.path).with_suffix(".ties"))
    for finding, record in zip(ties, records, strict=True):
        if record.digest:
            yield _build_vote_item(finding, record, manifest)._replace(label=None)


def _load_disagreements(
    manifest: Manifest, records: dict[str, ImageRecord], splits: dict[str, str]
) -> Iterator[ReviewItem]:
    """Yield an item for each image that a majority vote labelled, the closest votes first.

    The annotators select them, not the model, so test images are included.
    """
    findings = [finding for finding in manifest.findings if get_vote_counts(finding)]
    for finding in sorted(findings, key=_compute_agreement):
        path = escape_surrogates(finding.path)
        if path in records and records[path].digest:
            item = _build_vote_item(finding, records[path], manifest)
            yield item._replace(in_test=splits.get(path) == "test")


def _compute_agreement(finding: Finding) -> float:
    """Return the fraction of the votes in `finding` that the most frequent label has."""
    counts = get_vote_counts(finding).values()
    return max(counts) / sum(counts)


def _build_vote_item(finding: Finding, record: ImageRecord, manifest: Manifest) -> ReviewItem:
    """Return an item that suggests the label with the most votes, other than that of `record`."""
    counts = get_vote_counts(finding)
    other_texts = [
        text for text in counts if normalize_name(text) != normalize_name(str(record.label))
    ]
    suggested = Label.parse(next(iter(other_texts), str(record.label)), manifest.is_multi_label)
    votes = ", ".join(f"{text or 'none'}: {count:g}" for text, count in counts.items())
    return ReviewItem((record,), record.label, suggested, votes=votes)


def _load_unlabelled_items(
    project: ProjectPaths, records: dict[str, ImageRecord], is_multi_label: bool
) -> Iterator[ReviewItem]:
    """Yield the unlabelled images in the order that active learning ranked them."""
    for row in _read_rows(project, artifacts.LABELLING_QUEUE):
        record = records.get(UNLABELLED_PREFIX + row["path"]) or records.get(row["path"])
        if record:
            yield ReviewItem(
                files=(record,),
                label=None,
                suggested=Label.parse(row["suggested"], is_multi_label),
                confidence=float(row["confidence"]),
                is_ood=row["unfamiliar"] == "true",
            )


def _select_examples(records: Iterable[ImageRecord]) -> dict[str, list[ImageRecord]]:
    """Return some records of each class: those with the fewest labels, then in digest order."""
    examples: dict[str, list[ImageRecord]] = defaultdict(list)
    for record in sorted(
        records, key=lambda r: (len(r.label.present) + len(r.label.unknown), r.digest)
    ):
        for name in record.label.present:
            if len(examples[name]) < _MAX_EXAMPLES_PER_CLASS:
                examples[name].append(record)
    return examples
