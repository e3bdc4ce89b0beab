"""The YAML file that describes a YOLO dataset."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from yolox_distill.data.classes import distinct_names
from yolox_distill.data.formats.text import over_limit, read_text
from yolox_distill.data.limits import MAX_CLASSES, MAX_YAML_BYTES, MAX_YAML_MARKS
from yolox_distill.data.splits import SPLITS, split_called
from yolox_distill.errors import UserError, first_line

_INDEX = re.compile(r"\d{1,9}")
_NULL = ("", "~", "null", "Null", "NULL", "None")


@dataclass(frozen=True)
class Description:
    """What a dataset's YAML file says."""

    file: Path = field(compare=False)
    path: str  # where the entries of the splits start
    splits: dict[str, list[str]]  # folders and list files, as written
    names: dict[int, str] | None
    count: int | None  # "nc"
    keypoints: bool | None  # None where it has neither "kpt_shape" nor a "task"
    overridden: list[str]  # the keys that name a split which another key names too


def read_description(file: Path) -> Description:
    settings = _load(file)
    splits, keys = {}, defaultdict(list)
    # Of two keys for one split, the last holds, and the split's own name comes last.
    for key, value in sorted(settings.items(), key=lambda item: item[0] in SPLITS):
        entries = value if isinstance(value, list) else [value]
        if split := split_called(key):
            if not all(isinstance(entry, str) for entry in entries):
                raise UserError(f"{file}: {key!r} has to be a folder, a list file or a list of those. Correct it.")
            if entries := [entry.strip() for entry in entries if entry not in _NULL]:
                splits[split] = entries
                keys[split].append(key)
    path = settings.get("path", "")
    if not isinstance(path, str):
        raise UserError(f"{file}: 'path' has to be one folder. Correct it.")
    count = _count(settings, file)
    names = _names(settings, count, file)
    task = "pose" if "kpt_shape" in settings else settings.get("task")
    keypoints = task == "pose" if task in ("pose", "segment", "obb") else None
    overridden = [key for same in keys.values() for key in same[:-1]]
    return Description(file, "" if path in _NULL else path, splits, names, count, keypoints, overridden)


class _Loader(yaml.BaseLoader):
    """Builds only strings, lists and maps: no tag runs code, no alias is copied, and the class "no" stays text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark)
            seen.add(key.value)
        return mapping


def _load(file: Path) -> dict[str, Any]:
    text = read_text(file, at_most=MAX_YAML_BYTES)
    if sum(map(text.count, "\r\n,[{")) > MAX_YAML_MARKS:
        raise over_limit(file, f"{MAX_YAML_MARKS:,} lines and entries")
    try:
        settings = yaml.load(text, Loader=_Loader)
    except RecursionError as error:
        raise UserError(f"{file} nests too deeply. Write the names and paths out plainly.") from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{file}, line {mark.line + 1}" if mark else str(file)
        problem = getattr(error, "problem", None) or first_line(error)
        raise UserError(f"{where}: this is not valid YAML ({problem}). Correct it.") from error
    if not isinstance(settings, dict):
        raise UserError(f"{file} does not describe a dataset. It needs the keys 'train', 'val' and 'names'.")
    return {key.lower(): value for key, value in settings.items()}


def _count(settings: dict[str, Any], file: Path) -> int | None:
    count = settings.get("nc", "")
    if count in _NULL:
        return None
    if not isinstance(count, str) or not _INDEX.fullmatch(count) or int(count) > MAX_CLASSES:
        raise UserError(f"{file}: 'nc' has to be the number of classes, at most {MAX_CLASSES:,}. Correct it.")
    return int(count)


def _names(settings: dict[str, Any], count: int | None, file: Path) -> dict[int, str] | None:
    names = settings.get("names", "")
    if names in _NULL:
        return None
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        _INDEX.fullmatch(key) and isinstance(name, str) and name.strip() for key, name in names.items()
    ):
        raise UserError(f"{file}: 'names' has to be a list of names, or a map from numbers to names. Correct it.")
    if count not in (None, len(names)):
        raise UserError(f"{file}: 'nc' is {count}, but 'names' has {len(names)} classes. Correct one of them.")
    keys = sorted(names, key=int)
    return dict(zip(map(int, keys), distinct_names(names[key] for key in keys), strict=True))
