"""From the path that a user gives to the layout of the dataset there."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from yolox_distill.data.draft import Layout
from yolox_distill.data.formats.archive import unpack
from yolox_distill.data.formats.coco_layout import coco_file, coco_folder, find_coco_files
from yolox_distill.data.formats.tree import Tree
from yolox_distill.data.formats.voc_layout import voc_folder
from yolox_distill.data.formats.yolo_layout import find_description, has_yolo_labels, yolo_file, yolo_folder
from yolox_distill.data.splits import split_called
from yolox_distill.errors import UserError

_FORMATS = "COCO JSON, Pascal VOC XML, or YOLO text files named after their images"
_PAPERWORK = re.compile(r"readme|licen[cs]e|.*\.(md|pdf|zip)$", re.IGNORECASE)


def recognise(path: Path, classes: Sequence[str] | None, annotation_files: Mapping[str, str]) -> Layout:
    """`classes` names the numbers of a YOLO dataset that has no names of its own."""
    path = Path(os.path.normpath(path.expanduser().absolute()))
    suffix = path.suffix.lower()
    if path.is_dir():
        return _recognise_folder(path, classes, annotation_files)
    if not path.exists():
        raise UserError(f"The dataset {path} does not exist. Give a folder, a zip, a YAML or a JSON file.")
    if suffix == ".zip":
        return _recognise_folder(unpack(path), classes, annotation_files)
    if suffix == ".json":
        return coco_file(path, annotation_files)
    if suffix not in (".yaml", ".yml"):
        raise UserError(f"{path} is not a zip, a YAML or a JSON file. Give the dataset's folder, unpacked.")
    if annotation_files:
        raise UserError(f"{next(iter(annotation_files))}_ann is for COCO data, but {path} is YOLO. Leave it out.")
    return yolo_file(path, classes)


def _recognise_folder(folder: Path, classes: Sequence[str] | None, annotation_files: Mapping[str, str]) -> Layout:
    tree = _unwrapped(Tree(folder))
    if annotation_files:
        return coco_folder(tree, find_coco_files(tree), annotation_files)

    description = find_description(tree)
    coco_files = find_coco_files(tree)
    xml_files = tree.files({".xml"})
    yolo = has_yolo_labels(tree)
    # A lone XML file beside YOLO labels is a tool's project file.
    voc = len(xml_files) > (1 if yolo else 0)
    # A YAML file says most about a dataset, but one may be left over beside labels of another format.
    if description and (yolo or not (coco_files or xml_files)):
        layout = yolo_file(description, classes)
    elif coco_files:
        layout = coco_folder(tree, coco_files, {})
    elif voc:
        layout = voc_folder(tree, xml_files)
    elif yolo:
        layout = yolo_folder(tree, classes)
    else:
        raise UserError(f"Found no annotations in {folder}. Give the folder that holds the images and {_FORMATS}.")

    others = {"coco": coco_files, "voc": xml_files}
    for name, files in others.items():
        if files and name != layout.format:
            layout.notes.add("annotation files of another format, not read", files[0], len(files))
    if yolo and layout.format != "yolo":
        layout.notes.add("sets of YOLO label files with no YAML file, not read", tree.root)
    return layout


def _unwrapped(tree: Tree) -> Tree:
    """Steps into the folder that archives wrap a dataset in, whose name must not be taken for a split's."""
    folders, files = tree.listing(tree.root)
    paperwork = all(_PAPERWORK.match(name) for name in files)
    if len(folders) == 1 and paperwork and not split_called(folders[0]):
        inner = tree.root / folders[0]
        if not inner.is_symlink():
            return _unwrapped(Tree(inner))
    return tree
