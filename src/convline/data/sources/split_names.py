"""Recognize splits in the names of directories, tables and cells. "" means no split."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from convline.names import normalize_name, split_words

_SPLIT_BY_EXACT_NAME = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SPLIT_BY_WORD = _SPLIT_BY_EXACT_NAME | {
    **dict.fromkeys(("trainval", "trainset", "trn"), "train"),
    **dict.fromkeys(("eval", "evaluation", "valset", "validset"), "val"),
    **dict.fromkeys(("holdout", "heldout", "testset", "tst"), "test"),
}
_STOP_WORD = re.compile(r"\d+|images?|imgs?|data|(data)?set|split|files|photos|public|private")
_UNLABELLED_NAME = re.compile(r"nolabels?|unlabell?ed|(un|not)(sorted|annotated|tagged)|tolabel")
_PREDICTION_WORDS = {"pred", "predict", "prediction", "predictions", "inference"}


class ParsedName(NamedTuple):
    """A name without its split word: `cars_train` is `("train", ("cars",))`."""

    split: str
    other_words: tuple[str, ...]


class ParsedDirectory(NamedTuple):
    """A directory path without its split component: `train/cat` is `("train", ["cat"])`."""

    split: str
    names: list[str]


def parse_name(name: str) -> ParsedName:
    """Return the split that a word of `name` denotes, and the other words."""
    words = split_words(name)
    splits = {_SPLIT_BY_WORD[word] for word in words if word in _SPLIT_BY_WORD}
    if splits == {"train", "val"}:
        splits = {"train"}
    if len(splits) != 1:
        return ParsedName("", tuple(words))
    return ParsedName(splits.pop(), tuple(word for word in words if word not in _SPLIT_BY_WORD))


def infer_split(name: str) -> str:
    """Return the split that all of `name` denotes: `test1` and `PublicTest`, not `test_tube`."""
    split, other_words = parse_name(name)
    return _match_exact_split(name) or ("" if _remove_stop_words(other_words) else split)


def is_unlabelled_name(name: str) -> bool:
    """Return whether a directory name says that its images have no class, as `no_label` does."""
    return bool(_UNLABELLED_NAME.fullmatch("".join(_remove_stop_words(split_words(name)))))


def get_directory(path: str) -> str:
    """Return the parent of a POSIX path, several times faster than `posixpath.dirname`."""
    return path.rpartition("/")[0]


def get_names_at_depth(paths: Iterable[list[str]], depth: int) -> set[str]:
    """Return the distinct components at index `depth` of the `paths` that are deep enough."""
    return {names[depth] for names in paths if len(names) > depth}


def count_wrapper_levels(paths: Collection[list[str]]) -> int:
    """Return the number of top directories that contain all deeper ones, ignoring loose files."""
    depth = 0
    while len(get_names_at_depth(paths, depth)) == 1 and get_names_at_depth(paths, depth + 1):
        depth += 1
    return depth


def parse_directories(
    image_paths: Iterable[str], skip_wrapper: bool = False
) -> dict[str, ParsedDirectory]:
    """Return the split and the remaining names of each directory that contains an image.

    If there are split directories, directories outside them are omitted. With `skip_wrapper`,
    one top directory that contains everything, as is usual in an archive, is not a level.
    """
    paths = {
        directory: directory.split("/") if directory else []
        for directory in set(map(get_directory, image_paths))
    }
    wrapper_depth = count_wrapper_levels(paths.values())
    if skip_wrapper and wrapper_depth and all(paths.values()):
        paths = {directory: names[1:] for directory, names in paths.items()}
        wrapper_depth -= 1
    for depth in range(wrapper_depth + 3):  # train/cat, but also cat/train
        splits = _find_splits_at_depth(paths.values(), depth, is_top=depth <= wrapper_depth)
        if not splits:
            continue
        split_paths = {
            directory: names
            for directory, names in paths.items()
            if len(names) > depth and names[depth] in splits
        }
        # Unpacking an archive into a directory of the same name gives `train/train/cat`.
        unrepeated_names = {
            names[depth]
            for names in split_paths.values()
            if names[depth + 1 : depth + 2] != [names[depth]]
        }
        return {
            directory: ParsedDirectory(
                splits[names[depth]],
                names[wrapper_depth:depth]
                + names[depth + (1 if names[depth] in unrepeated_names else 2) :],
            )
            for directory, names in split_paths.items()
        }
    return _parse_compound_names(paths, wrapper_depth) or {
        directory: ParsedDirectory("", names) for directory, names in paths.items()
    }


def _match_exact_split(name: str) -> str:
    """Return the split of a standard name, such as `Valid` or `test_set`."""
    return _SPLIT_BY_EXACT_NAME.get(normalize_name(name).removesuffix("set").rstrip("_- "), "")


def _remove_stop_words(words: Iterable[str]) -> tuple[str, ...]:
    return tuple(word for word in words if not _STOP_WORD.fullmatch(word))


def _parse_compound_names(paths: dict[str, list[str]], depth: int) -> dict[str, ParsedDirectory]:
    """Parse names that combine a split and a class, like `train_cats`. Return {} if any fails."""
    parsed = {name: parse_name(name) for name in get_names_at_depth(paths.values(), depth)}
    training_classes = {words for split, words in parsed.values() if split == "train"}
    is_compound = all(split and words in training_classes for split, words in parsed.values())
    if not is_compound or len(training_classes) == len(parsed):
        return {}
    return {
        directory: ParsedDirectory(
            parsed[names[depth]].split,
            ["_".join(parsed[names[depth]].other_words), *names[depth + 1 :]],
        )
        for directory, names in paths.items()
        if len(names) > depth
    }


def _find_splits_at_depth(paths: Collection[list[str]], depth: int, is_top: bool) -> dict[str, str]:
    """Return `{directory name: split}` if the directories at `depth` are splits, and else {}.

    The siblings decide, since a single `train` may be a class of vehicles. The looser a name
    matches, and the deeper it is, the more of its siblings must be splits too.
    """
    if not is_top and any(0 < len(names) <= depth for names in paths):
        return {}
    names = get_names_at_depth(paths, depth)
    exact = {name: _match_exact_split(name) for name in names if _match_exact_split(name)}
    inferred = {name: infer_split(name) for name in names if infer_split(name)}
    affixed = {name: parse_name(name).split for name in names if parse_name(name).split}
    if len({_remove_stop_words(parse_name(name).other_words) for name in affixed}) != 1:
        affixed = {}  # `cars_train` needs `cars_test`, not `test_tube`

    def covers_all_names(splits: dict[str, str]) -> bool:
        return all(
            name in splits or _PREDICTION_WORDS & set(split_words(name)) or is_unlabelled_name(name)
            for name in names
        )

    for splits in (exact, inferred, affixed):
        split_count = len(set(splits.values()))
        has_train = "train" in splits.values()
        is_complete = covers_all_names(splits)
        if has_train and split_count > 1 and (is_complete or (is_top and splits is not affixed)):
            return splits
        if splits is exact and is_complete and (has_train or (is_top and split_count > 1)):
            return splits
    return (
        inferred if is_top and "train" in inferred.values() and covers_all_names(inferred) else {}
    )
