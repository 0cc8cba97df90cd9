"""Resolving several rows for one image, such as the votes of annotators, into one label."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache

from convline.data.manifest import Finding, SourceIndex, Tags
from convline.labels import Label
from convline.names import normalize_name

Votes = Mapping[Tags, float]  # the vote count of each label; empty for an unlabelled image

# The kinds of finding. The detail of both is a JSON object with the vote count of each label.
LABEL_DISAGREEMENT, LABEL_TIE = "label_disagreement", "label_tie"


def is_systematic(count: int, image_count: int) -> bool:
    """Return whether `count` of `image_count` images are too many to be data entry errors."""
    return count >= max(4, 0.1 * image_count) or count >= max(30, 0.03 * image_count)


def collect_votes(
    rows_by_path: Mapping[str, list[int]],
    row_votes: Sequence[Votes],
    annotators: Sequence[str] | None,
    multi_label: bool | str,
    are_rows_objects: bool,
) -> tuple[dict[str, Votes], bool]:
    """Return the votes of each image, and whether rows that were united may be separate votes.

    The rows of an image are votes if their `annotators` do not mostly disagree, if labels recur and
    every image has as many rows, or if `multi_label` is False. Otherwise, each row adds a label.
    If `are_rows_objects`, as with bounding boxes, a label that recurs is no evidence of votes.
    """
    voters: Sequence[object] = annotators or range(len(row_votes))
    name_lists = [
        [name for row in rows for tags in row_votes[row] for name in tags.present]
        for rows in rows_by_path.values()
        if len(rows) > 1 and (not annotators or len({annotators[row] for row in rows}) > 1)
    ]
    agreed_count = sum(len(set(names)) < len(names) for names in name_lists)
    if annotators:
        disputed_count = sum(len(set(names)) == len(names) > 1 for names in name_lists)
        may_be_votes = True
        are_votes = disputed_count <= agreed_count or not is_systematic(
            disputed_count, len(rows_by_path)
        )
    else:
        may_be_votes = is_systematic(agreed_count, len(rows_by_path)) and not are_rows_objects
        are_votes = (
            may_be_votes
            and multi_label == "auto"
            and len(set(map(len, rows_by_path.values()))) == 1
        )
    are_votes |= multi_label is False
    if not are_votes:
        voters = [None] * len(row_votes)
    normalize = cache(normalize_name)
    votes_by_path = {
        path: _merge_rows(rows, voters, row_votes, normalize)
        if len(rows) > 1
        else row_votes[rows[0]]
        for path, rows in rows_by_path.items()
    }
    return votes_by_path, may_be_votes and not are_votes


def resolve_votes(
    votes_by_path: Mapping[str, Votes], index: SourceIndex, renames: Mapping[str, str | None]
) -> dict[str, Tags]:
    """Return the majority label of each image, and add a finding to `index` for each dispute.

    If `index` is multi-label, each class is decided separately, and a tie makes it unknown.
    Otherwise an image with a tie is omitted. Names that `renames` (`data.classes`) or their
    spelling make one class are counted together.
    """
    is_multi_label = index.tags is not None
    normalized_renames = {normalize_name(old): new for old, new in renames.items()}
    raw_names: dict[str, str] = {}  # the first one for each normalized class name

    def get_class_name(name: str) -> str:
        return renames.get(name, normalized_renames.get(normalize_name(name))) or name

    @cache
    def unify_names(names: frozenset[str]) -> frozenset[str]:
        index.voted_labels.update(names)
        return frozenset(
            raw_names.setdefault(normalize_name(get_class_name(name)), name)
            for name in sorted(names)
        )

    labels = {}
    for path, votes in votes_by_path.items():
        if len(votes) == 1:
            (labels[path],) = votes
            continue
        counts: dict[Tags, float] = {}
        for tags, count in votes.items():
            if tags.present or is_multi_label:  # an empty single label is an abstention
                key = Tags(*map(unify_names, tags))
                counts[key] = counts.get(key, 0) + count
        ranking = sorted(counts, key=lambda tags: (-counts[tags], *map(sorted, tags)))
        is_tie = (
            not is_multi_label and list(counts.values()).count(max(counts.values(), default=0)) > 1
        )
        if not is_tie:
            labels[path] = _vote_by_class(counts) if is_multi_label else next(iter(ranking), Tags())
        if len(counts) > 1:
            detail = {
                str(Label.from_names(*(map(get_class_name, names) for names in tags))): round(
                    counts[tags], 3 if counts[tags] % 1 else None
                )
                for tags in ranking
            }
            kind = LABEL_TIE if is_tie else LABEL_DISAGREEMENT
            index.add_finding(path, kind, json.dumps(detail, ensure_ascii=False))
    return labels


def get_vote_counts(finding: Finding) -> dict[str, float]:
    """Return the vote count of each label text, the highest first, or {} for another kind."""
    return json.loads(finding.detail) if finding.kind in (LABEL_DISAGREEMENT, LABEL_TIE) else {}


def _merge_rows(
    rows: list[int],
    voters: Sequence[object],
    row_votes: Sequence[Votes],
    normalize: Callable[[str], str],
) -> Votes:
    """Return the votes in the `rows` of one image. The rows of one voter unite into one vote."""
    tags_by_voter: dict[object, list[Tags]] = defaultdict(list)
    votes: dict[Tags, float] = defaultdict(int)
    for row in rows:
        for tags, count in row_votes[row].items():
            if count == 1 == len(row_votes[row]):
                tags_by_voter[voters[row]].append(tags)
            else:  # the row holds counts
                votes[tags] += count
    for items in tags_by_voter.values():
        names = {normalize(name): name for tags in reversed(items) for name in tags.present}
        unknown = frozenset.intersection(*(tags.unknown for tags in items))
        votes[Tags(frozenset(names.values()), unknown)] += 1
    return votes


def _vote_by_class(votes: Votes) -> Tags:
    """Return the classes that most annotators gave as present, and those with a tie as unknown."""
    names = {name for tags in votes for name in tags.present | tags.unknown}
    margins = {
        name: sum(
            count if name in tags.present else -count
            for tags, count in votes.items()
            if name not in tags.unknown
        )
        for name in names
    }
    return Tags(
        present=frozenset(name for name in names if margins[name] > 0),
        unknown=frozenset(name for name in names if margins[name] == 0),
    )
