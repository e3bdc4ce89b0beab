"""LabelMe JSON, which X-AnyLabeling writes too: a file of shapes for each image."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from yolox_distill.data.classes import class_name
from yolox_distill.data.draft import DraftBuilder, require_few_boxes
from yolox_distill.data.formats.pairing import Finder
from yolox_distill.data.formats.per_image import FileFormat
from yolox_distill.data.formats.text import (
    MAX_POINTS,
    over_limit,
    parse_json,
    parse_marks,
    parse_number,
    read_text,
    skim_text,
)
from yolox_distill.data.formats.tree import Tree
from yolox_distill.errors import UserError

_BOXES = ("rectangle", "mask")  # a mask's points are the corners of its box
_OUTLINES = ("polygon", "circle", "rotation", "oriented_rectangle", "quadrilateral", "cuboid")
_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_NO_CLASSES = ("__ignore__", "_background_")

Point = tuple[float, float]


def find_labelme_files(tree: Tree, other_files: Collection[Path]) -> list[Path]:
    """Returns a dataset's LabelMe files. Any JSON file named after an image then counts, so that damage shows."""
    files = [file for file in tree.files({".json"}) if file not in other_files]
    if not any(map(is_labelme, files)):
        return []
    images = Finder(tree)
    return [file for file in files if images.exists(file.name) or is_labelme(file)]


def is_labelme(file: Path) -> bool:
    text = skim_text(file)
    return '"shapes"' in text and any(f'"{key}"' in text for key in ("imagePath", "imageWidth", "shape_type"))


def _parse(file: Path, builder: DraftBuilder) -> str | None:
    document = parse_json(read_text(file), file)  # it may hold the whole image
    if not isinstance(document, dict) or not ("shapes" in document or "imagePath" in document):
        builder.notes.add("JSON files that are not LabelMe's, skipped", file)
        return None
    if not isinstance(shapes := document.get("shapes"), list):
        raise UserError(f"{file} has no 'shapes' list. Save it again from LabelMe.")
    require_few_boxes(len(shapes), file)
    height, width = (
        parse_number(str(document.get(key) or 0), f"{file}, {key}") for key in ("imageHeight", "imageWidth")
    )
    builder.add_image(f"the image of {file}", source=f"{file}, shape", size=(height, width))

    objects: dict[object, tuple[list[Point], str, int, list[str]]] = {}
    for number, shape in enumerate(shapes, start=1):
        where = f"{file}, shape {number}"
        if not isinstance(shape, dict) or shape.get("label") is None or not (name := class_name(shape["label"])):
            raise UserError(f"{where}: a shape needs a 'label'. Add its class.")
        kind = str(shape.get("shape_type") or "polygon").strip().lower()  # early versions had no others
        if kind in _WITHOUT_AREA or name in _NO_CLASSES:
            builder.notes.add("points, lines and shapes labelled __ignore__ or _background_, skipped", where)
            continue
        if kind in _OUTLINES:
            builder.notes.add("polygons, circles and rotated boxes, read as the upright box around them", where)
        # LabelMe's group joins the parts of an object that something hides the middle of.
        grouped = kind == "polygon" and shape.get("group_id") not in (None, "")
        key = (name, str(shape["group_id"])) if grouped else number
        if key in objects:
            builder.notes.add("polygons joined to another of their label and group", where)
        attributes = [values for field in ("flags", "attributes") if isinstance(values := shape.get(field), dict)]
        marks = parse_marks(shape, where, *attributes)
        objects.setdefault(key, ([], name, number, marks))[0].extend(_points(shape, kind, where))
    for points, name, number, marks in objects.values():
        xs, ys = zip(*points, strict=True)
        builder.add_box([min(xs), min(ys), max(xs), max(ys)], name, number, marks)
    return str(document.get("imagePath") or "").strip()


def _points(shape: dict[str, Any], kind: str, where: str) -> list[Point]:
    """Returns points whose bounding box is that of the shape."""
    if kind not in (*_BOXES, *_OUTLINES):
        raise UserError(f"{where}: the shape_type {kind[:40]!r} is not known. Draw it as a rectangle or a polygon.")
    given = shape.get("points")
    if isinstance(given, list) and len(given) > MAX_POINTS:
        raise over_limit(where, f"{MAX_POINTS:,} points")
    if not isinstance(given, list) or len(given) < 2 or any(type(pair) is not list or len(pair) != 2 for pair in given):
        raise UserError(f"{where}: 'points' has to be a list of at least two [x, y] pairs. Correct it.")
    points = [(parse_number(str(x), where), parse_number(str(y), where)) for x, y in given]
    if kind == "circle":  # its centre, and a point on its edge
        (x, y), radius = points[0], math.dist(points[0], points[1])
        return [(x - radius, y - radius), (x + radius, y + radius)]
    return points


LABELME = FileFormat("labelme", ".json", ("labels.txt", "classes.txt", "label_list.txt"), _parse)
