"""The names of a dataset's splits, as people spell them."""

import re

SPLITS = ("train", "val", "test")
_ALIASES = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "minival", "eval"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def split_called(name: str) -> str | None:
    """The split that this whole name stands for: `Valid` or `train2017`, but not `train_station`."""
    return _ALIASES.get(name.lower().rstrip("0123456789"))


def split_mentioned(name: str) -> str | None:
    """The split that the last such word of a name stands for, as in `instances_val2017`."""
    words = _WORD.findall(re.sub(r"(?i)trainval", "Train", name))
    return next((split for word in reversed(words) if (split := split_called(word))), None)


def without_split(name: str) -> str:
    """What the names of one export's splits have in common."""
    return _WORD.sub(lambda word: "" if split_called(word[0]) else word[0], name)
