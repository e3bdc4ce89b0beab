"""The YAML file that describes a YOLO dataset."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from yolox_distill.data.classes import distinct_names
from yolox_distill.data.formats.text import read_lines, read_text, skim_text
from yolox_distill.data.limits import MAX_CLASSES, MAX_NESTING, MAX_YAML_ALIASES
from yolox_distill.data.splits import split_called
from yolox_distill.errors import UserError

_DATASET_KEY = re.compile(r"""(?:^|[{,\r])\s{0,8}["']?(?:names|nc)["']?\s*:""", re.MULTILINE | re.IGNORECASE)
_SPLIT_KEY = re.compile(r"""(?:^|[{,\r])\s{0,8}["']?(?:train|val|valid|names)["']?\s*:""", re.MULTILINE | re.IGNORECASE)
_NULL = ("", "~", "null", "Null", "NULL", "None")


@dataclass(frozen=True)
class Description:
    file: Path
    path: str  # where the entries of the splits start
    splits: dict[str, list[str]]  # folders and list files, as written
    names: dict[int, str] | None
    count: int | None  # "nc"
    keypoints: bool


def is_description(file: Path) -> bool:
    """Tells a dataset's YAML file, even a damaged one, from those of models and runs."""
    text = skim_text(file)
    return bool(_DATASET_KEY.search(text) and _SPLIT_KEY.search(text))


def read_description(file: Path) -> Description:
    settings = _load(file)
    splits = {}
    for key, value in settings.items():
        entries = value if isinstance(value, list) else [value]
        if split := split_called(key):
            if not all(isinstance(entry, str) for entry in entries):
                raise UserError(f"{file}: {key!r} has to be a folder, a list file or a list of those. Correct it.")
            if entries := [entry.strip() for entry in entries if entry not in _NULL]:
                splits[split] = entries
    path = settings.get("path", "")
    if not isinstance(path, str):
        raise UserError(f"{file}: 'path' has to be one folder. Correct it.")
    count = _count(settings, file)
    names = _names(settings, count, file)
    return Description(file, "" if path in _NULL else path, splits, names, count, "kpt_shape" in settings)


def read_names(file: Path) -> dict[int, str]:
    """A class file with a name on each line."""
    names = distinct_names(line for _, line in read_lines(file))
    if not names:
        raise UserError(f"{file} is empty. Write the class names into it, one on each line.")
    return dict(enumerate(names))


class _Loader(yaml.BaseLoader):
    """Builds only strings, lists and maps: no tag runs code, and the class "no" stays text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark)
            seen.add(key.value)
        return mapping


def _load(file: Path) -> dict[str, Any]:
    text = read_text(file)
    try:
        _check_limits(text, file)
        settings = yaml.load(text, Loader=_Loader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{file}, line {mark.line + 1}" if mark else str(file)
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise UserError(f"{where}: this is not valid YAML ({problem}). Correct it.") from error
    if not isinstance(settings, dict):
        raise UserError(f"{file} does not describe a dataset. It needs the keys 'train', 'val' and 'names'.")
    return {key.lower(): value for key, value in settings.items()}


def _check_limits(text: str, file: Path) -> None:
    aliases = depth = 0
    for event in yaml.parse(text, Loader=yaml.BaseLoader):
        aliases += isinstance(event, yaml.AliasEvent)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if aliases > MAX_YAML_ALIASES or depth > MAX_NESTING:
            raise UserError(
                f"{file} has over {MAX_YAML_ALIASES} aliases or nests over {MAX_NESTING} deep. Write the "
                "names and paths out plainly."
            )


def _count(settings: dict[str, Any], file: Path) -> int | None:
    count = settings.get("nc", "")
    if count in _NULL:
        return None
    if not _is_index(count) or int(count) > MAX_CLASSES:
        raise UserError(f"{file}: 'nc' has to be the number of classes, at most {MAX_CLASSES:,}. Correct it.")
    return int(count)


def _names(settings: dict[str, Any], count: int | None, file: Path) -> dict[int, str] | None:
    names = settings.get("names", "")
    if names in _NULL:
        return None
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        _is_index(key) and isinstance(name, str) and name.strip() for key, name in names.items()
    ):
        raise UserError(f"{file}: 'names' has to be a list of names, or a map from numbers to names. Correct it.")
    if count not in (None, len(names)):
        raise UserError(f"{file}: 'nc' is {count}, but 'names' has {len(names)} classes. Correct one of them.")
    keys = sorted(names, key=int)
    return dict(zip(map(int, keys), distinct_names(names[key] for key in keys), strict=True))


def _is_index(value: object) -> bool:
    return isinstance(value, str) and value.isdecimal() and len(value) < 10
