"""A COCO JSON file as a document: its lists, its ids and its categories."""

import json
import re
from pathlib import Path
from typing import Any

from yolox_distill.data.classes import class_name, distinct_names
from yolox_distill.data.formats.text import read_text
from yolox_distill.errors import UserError

Entry = dict[str, Any]
Id = int | str
_CATEGORIES = re.compile(r'"categories"\s*:\s*')


def read_categories(path: Path) -> tuple[str, ...]:
    """The class names by category id, if possible without parsing the rest, which can be gigabytes."""
    text = read_text(path, any_size=True)
    starts = [match.end() for match in _CATEGORIES.finditer(text)]
    if len(starts) == 1:
        try:
            document = {"categories": json.JSONDecoder().raw_decode(text, starts[0])[0]}
            return tuple(names_by_id(document, path).values())
        except (ValueError, RecursionError):
            pass  # the whole parse says where
    return tuple(names_by_id(parse_document(text, path), path).values())


def parse_document(text: str, path: Path) -> Entry:
    try:
        document = json.loads(text, object_hook=_without_mask)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {error.lineno}, column {error.colno}: this is not valid JSON ({error.msg}). "
            "Correct it, or export the file again."
        ) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} nests too deeply or holds an endless number. Export it again.") from error
    if not isinstance(document, dict):
        raise UserError(f"{path} is not COCO JSON, which has images, annotations and categories. Export as COCO.")
    return document


def _without_mask(entry: Entry) -> Entry:
    """Masks are most of a real file. Dropping each as it is parsed keeps them from piling up in memory."""
    if "segmentation" in entry and entry.get("bbox"):
        del entry["segmentation"]
    return entry


def entries_under(document: Entry, key: str, path: Path) -> list[Entry]:
    entries = document.get(key)
    if not isinstance(entries, list):
        raise UserError(f"{path} has no {key!r} list, so it is not COCO JSON. Export the dataset as COCO.")
    if set(map(type, entries)) - {dict}:
        position = next(at for at, entry in enumerate(entries) if not isinstance(entry, dict))
        raise UserError(f"{path}, {key}[{position}]: this has to be an object in braces. Correct it.")
    return entries


def id_key(value: Any) -> Id:
    """The same key for 7, 7.0 and "7"."""
    if type(value) is int:
        return value
    text = str(value).strip()
    return int(text.partition(".")[0]) if re.fullmatch(r"-?(0|[1-9][0-9]{0,99})(\.0+)?", text) else text


def names_by_id(document: Entry, path: Path) -> dict[Id, str]:
    """Names by id, in the order of the ids."""
    names: dict[Id, str] = {}
    for position, entry in enumerate(entries_under(document, "categories", path)):
        if entry.get("id") is None or entry.get("name") is None or not class_name(entry["name"]):
            raise UserError(f"{path}, categories[{position}]: a category needs an 'id' and a 'name'. Add them.")
        key, name = id_key(entry["id"]), class_name(entry["name"])
        if names.setdefault(key, name) != name:
            raise UserError(
                f"{path}, categories[{position}]: {name!r} has the id of {names[key]!r}. Give each its own."
            )
    ids = sorted(names, key=lambda key: (isinstance(key, str), key))
    return dict(zip(ids, distinct_names(names[key] for key in ids), strict=True))
