"""Recognising the format and layout of the dataset at a user's path, and noting the files that are not followed."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from yolox_distill.data.classes import distinct_names
from yolox_distill.data.draft import Layout, split_called, split_mentioned
from yolox_distill.data.formats.archive import unpack
from yolox_distill.data.formats.box_list import find_box_lists, is_box_list, list_folder
from yolox_distill.data.formats.box_table import COLUMNS, is_box_table, table_folder
from yolox_distill.data.formats.class_files import holds_yolo_rows
from yolox_distill.data.formats.coco import coco_file, coco_folder, find_coco_files
from yolox_distill.data.formats.labelme import LABELME, find_labelme_files, is_labelme
from yolox_distill.data.formats.named_rows import find_named_rows, named_rows_layout
from yolox_distill.data.formats.pairing import Finder
from yolox_distill.data.formats.per_image import per_image_layout
from yolox_distill.data.formats.text import skim_text
from yolox_distill.data.formats.tree import IMAGE_NAME, Tree, export_of, file_name
from yolox_distill.data.formats.voc import VOC
from yolox_distill.data.formats.yolo_layout import (
    find_description,
    has_yolo_labels,
    is_description,
    yolo_file,
    yolo_folder,
)
from yolox_distill.errors import NoAnnotations, UserError

_FORMATS = (
    "COCO JSON, Pascal VOC XML, LabelMe JSON, TensorFlow CSV, a list of images and boxes, or YOLO or KITTI text files "
    "named after their images"
)
_PAPERWORK = re.compile(r"(readme|licen[cs]e)([^.]*|.*\.(txt|rst|html))|.*\.(md|pdf|zip)", re.IGNORECASE)
_CONVERT = "Convert it to COCO JSON, or read it with Dataset.from_records"
# Tools' own formats, which are not read: a mark near the start of the file, the name, and the remedy.
_FOREIGN = [
    (r"<annotations[\s>][\s\S]*<(version|meta|image|track)[\s>]", "CVAT's own XML", 'In CVAT, export as "COCO 1.0"'),
    (r"<dataset[\s>][\s\S]*<images", "dlib's XML", _CONVERT),
    (r'"from_name"|"rectanglelabels"', "Label Studio's own JSON", 'In Label Studio, export as "COCO"'),
    (r'"categories"\s*:\s*\{\s*"label"', "Datumaro's JSON", 'Export as "COCO 1.0"'),
    (r'"shape_attributes"|"_via_settings"|region_shape_attributes', "VIA's own format", "In VIA, export as COCO"),
    (r'"imagefilename"|"coordinates"\s*:\s*\{\s*"(x|y|width|height)"', "Create ML's JSON", _CONVERT),
    (r'"classTitle"', "Supervisely's JSON", _CONVERT),
    (r'"asset"\s*:[\s\S]*"regions"', "VoTT's own JSON", "In VoTT, export as Pascal VOC"),
]
_SKIMMED_FILES = 50
# The files that may name splits or classes.
_CLASS_FILE = re.compile(
    r"(\w+_)?_?(class(es)?|categories|labels|names|(label|class)[_-]?(list|map|names))\.txt|.*\.(names|labels|pbtxt)"
)
_OTHER_LIST = re.compile(r"(class(es)?|categories|(label|class)[_-]?(list|map|names)|(\w+_)?splits?)\.(json|csv|ya?ml)")
_SUFFIXES = (".txt", ".csv", ".json", ".lst", ".names", ".labels", ".pbtxt", ".yaml", ".yml", ".data")
_DARKNET_PATH = re.compile(r"^\s*(?:train|valid|names)\s*=\s*(.*\S)", re.MULTILINE)
_OTHER_VOC_TASKS = ("segmentation", "layout", "action")
_CLASS_BYTES = 2**20
_START = 4096  # bytes, which tell what a file is


def recognise(path: Path, classes: Sequence[str] | None, annotation_files: Mapping[str, str]) -> Layout:
    """Returns the layout of the dataset at `path`. `classes` names the numbers of YOLO labels that no file names."""
    path = Path(os.path.normpath(path.expanduser().absolute()))
    if not path.exists():
        raise UserError(f"The dataset {path} does not exist. Give a folder, a zip, or a YAML, JSON or CSV file.")
    if path.is_dir() or path.suffix.lower() == ".zip":
        tree = _unwrapped(Tree(path if path.is_dir() else unpack(path)))
        layout = _recognise_folder(tree, classes, annotation_files)
        _note_unused(tree, layout, depth=4)
    else:
        layout = _recognise_file(path, classes, annotation_files)
        _note_unused(Tree(layout.root), layout, depth=0)
    return layout


def _recognise_file(path: Path, classes: Sequence[str] | None, annotation_files: Mapping[str, str]) -> Layout:
    suffix = path.suffix.lower()
    _refuse_foreign([path] if suffix in (".xml", ".json", ".csv") else [])
    if suffix == ".json" and not is_labelme(path):
        return coco_file(path, annotation_files)
    listed = is_box_list(path)
    if suffix not in (".yaml", ".yml", ".csv") and not listed:
        raise UserError(
            f"{path} is not a zip, a list of boxes, or a YAML, COCO JSON or CSV file. Give the dataset's folder, "
            "unpacked."
        )
    if annotation_files:
        raise UserError(f"{next(iter(annotation_files))}_ann is for COCO data, which {path} is not. Leave it out.")
    if suffix in (".yaml", ".yml"):
        return yolo_file(path, classes)
    tree, files = export_of(path)
    return list_folder(tree, [*files.values()], classes) if listed else table_folder(tree, [*files.values()])


def _recognise_folder(tree: Tree, classes: Sequence[str] | None, annotation_files: Mapping[str, str]) -> Layout:
    coco_files = find_coco_files(tree)
    if annotation_files:
        return coco_folder(tree, coco_files, annotation_files)

    description = find_description(tree)
    images = Finder(tree)
    named_rows = find_named_rows(images)
    yolo = not named_rows and has_yolo_labels(images)
    files = {
        "coco": coco_files,
        "voc": tree.files({".xml"}),
        "labelme": find_labelme_files(tree, set(coco_files)),
        "csv": list(filter(is_box_table, tree.files({".csv"}))),
        "named-rows": named_rows,
        "list": find_box_lists(images),
    }
    readable = {name for name, paths in files.items() if not all(map(_foreign, paths))}
    if len(files["voc"]) == 1 and (yolo or readable - {"coco", "voc"}):  # a tool's project file
        readable.discard("voc")
    # A YAML file says most about a dataset, but one may be left over beside labels of another format.
    if description and (yolo or not any(files.values())):
        layout = yolo_file(description, classes)
    elif "coco" in readable:
        layout = coco_folder(tree, coco_files, {})
    elif "voc" in readable:
        layout = per_image_layout(tree, VOC, files["voc"])
    elif yolo:
        layout = yolo_folder(tree, classes)
    elif "labelme" in readable:
        layout = per_image_layout(tree, LABELME, files["labelme"])
    elif "csv" in readable:
        layout = table_folder(tree, files["csv"])
    elif named_rows:
        layout = named_rows_layout(tree, named_rows)
    elif files["list"]:
        layout = list_folder(tree, files["list"], classes)
    else:
        raise _no_annotations(tree)

    for name, paths in files.items():
        if paths and name != layout.format:
            layout.notes.add("annotation files of another format, not read", paths[0], len(paths))
    if yolo and layout.format != "yolo":
        layout.notes.add("sets of YOLO label files with no YAML file, not read", tree.root)
    return layout


def _note_unused(tree: Tree, layout: Layout, depth: int) -> None:
    """Notes the files that name splits or classes and were not followed, since the user may rely on them."""
    images = Finder(tree)
    used_names = {file.name for file in layout.used_files}
    for file in tree.files(_SUFFIXES, depth=depth):
        name = file.name.lower()
        if file in layout.used_files or file.parent.name.lower() in _OTHER_VOC_TASKS:
            continue
        if _OTHER_LIST.fullmatch(name):
            unused = not images.exists(file.stem)
        elif name.endswith(".json"):  # COCO files have their own note, and are no plain list
            unused = bool(split_called(file.stem) and re.match(r'\s*\[\s*"', skim_text(file, _START)))
        elif name.endswith((".yaml", ".yml")):
            unused = is_description(file)
        elif name.endswith(".data"):
            unused = not used_names.issuperset(map(file_name, _DARKNET_PATH.findall(skim_text(file, _START))))
        elif _CLASS_FILE.fullmatch(name):
            names = distinct_names(line for line in skim_text(file, _CLASS_BYTES).splitlines() if line.strip())
            unused = bool(names) and names != layout.classes and not holds_yolo_rows(file)
        else:
            unused = bool(split_mentioned(file.stem)) and not images.exists(name) and _lists_images(file, images)
        if unused:
            layout.notes.add("files that name splits or classes, not followed", file)


def _lists_images(file: Path, images: Finder) -> bool:
    lines = skim_text(file, _START).splitlines()
    return any(IMAGE_NAME.match(line) or images.exists(file_name(line.strip())) for line in lines)


def _no_annotations(tree: Tree) -> UserError:
    _refuse_foreign(tree.files({".xml", ".json", ".csv"})[:_SKIMMED_FILES])
    hints = [f" {file} has no header with the columns {COLUMNS}." for file in tree.files({".csv"})[:1]]
    hints = hints or [f" {file} is empty, or in no format that is read." for file in tree.files({".json"})[:1]]
    advice = f"Give the folder that holds the images and {_FORMATS}."
    return NoAnnotations(f"Found no annotations in {tree.root}.{''.join(hints)} {advice}")


def _foreign(file: Path) -> str | None:
    """Returns what to tell the user, if the file is in a tool's own format."""
    start = skim_text(file, 2**16)
    if re.search(r'"(images|image_id)"\s*:', start):  # COCO, with fields that a tool has added
        return None
    known = ((name, remedy) for mark, name, remedy in _FOREIGN if re.search(mark, start))
    return next((f"{file} is {name}, which is not read. {remedy}." for name, remedy in known), None)


def _refuse_foreign(files: Iterable[Path]) -> None:
    if message := next(filter(None, map(_foreign, files)), None):
        raise UserError(message)


def _unwrapped(tree: Tree) -> Tree:
    """Returns the tree inside any folder that only wraps the dataset, whose name must not be taken for a split's."""
    folders, files = tree.listing(tree.root).folders, tree.file_names(tree.root)
    if len(folders) == 1 and not split_called(folders[0]):
        inner = tree.root / folders[0]
        paperwork = all(_PAPERWORK.fullmatch(name) and not holds_yolo_rows(tree.root / name) for name in files)
        if paperwork and not inner.is_symlink():
            return _unwrapped(Tree(inner))
    return tree
