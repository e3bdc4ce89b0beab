"""Pascal VOC XML files."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from yolox_distill.data.classes import class_name
from yolox_distill.data.draft import Draft, DraftBuilder
from yolox_distill.data.formats.finder import Finder, file_name, stem_key
from yolox_distill.data.formats.text import parse_flag, parse_number
from yolox_distill.data.formats.tree import Tree
from yolox_distill.data.formats.xml_file import Element, read_xml
from yolox_distill.errors import UserError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_XML_FOLDERS = ("annotations", "annotation", "labels", "xml", "xmls")


class Unlabelled(NamedTuple):
    """An image that a list names, though it has no XML file."""

    name: str
    project: Path


def read_voc(tree: Tree, split: str, entries: Sequence[Path | Unlabelled]) -> Draft:
    builder = DraftBuilder(f"the {split} split of {tree.root}")
    images = _Images(tree, split)
    for entry in entries:
        if isinstance(entry, Unlabelled):
            image = images.of_listed(entry)
            builder.add_image(image or entry.name, found=image is not None, source=entry.name)
            if image:
                builder.notes.add("listed images with no XML file, used as background", image)
            continue
        root = read_xml(entry)
        if root.tag != "annotation":
            builder.notes.add(f"XML files that start with <{root.tag}>, not VOC's <annotation>, skipped", entry)
            continue
        image = images.of_xml(entry, root.text_of("filename"))
        shown = image or f"the image of {entry}"
        builder.add_image(shown, found=image is not None, source=f"{entry}, line", size=_size(root, entry))
        _add_objects(root, entry, builder)
    return builder.finish()


def _size(root: Element, file: Path) -> tuple[float, float]:
    size = root.child("size")
    if size is None:
        return 0, 0
    where = f"{file}, line {size.line}"
    return parse_number(size.text_of("height") or "0", where), parse_number(size.text_of("width") or "0", where)


def _add_objects(root: Element, file: Path, builder: DraftBuilder) -> None:
    # Direct children only: a <part> and an <attribute> have names and boxes of their own.
    for element in root.children:
        if element.tag != "object":
            continue
        where = f"{file}, line {element.line}"
        name, box = element.child("name"), element.child("bndbox")
        if name is None or not name.text:
            raise UserError(f"{where}: this <object> has no <name>. Add its class.")
        if box is None:
            builder.notes.add("objects with no <bndbox>, skipped", where)
            continue
        corners = []
        for tag in _CORNERS:
            corner = box.child(tag)
            if corner is None:
                raise UserError(f"{file}, line {box.line}: this <bndbox> has no <{tag}>. Add it.")
            corners.append(parse_number(corner.text, f"{file}, line {corner.line}"))
        difficult = parse_flag(element.text_of("difficult"), f"{where}, <difficult>")
        builder.add_box(corners, class_name(name.text), name.line, difficult=difficult)


class _Images:
    """An XML file belongs to the image of its own name. <filename> and <path> go stale on renaming."""

    def __init__(self, tree: Tree, split: str) -> None:
        self._tree = tree
        self._split = split
        self._images = Finder(tree)
        self._xml_files = Finder(tree, {".xml"})
        self._bases: dict[Path, list[Path]] = {}

    def of_xml(self, file: Path, written: str) -> str | None:
        name = file_name(written)
        if stem_key(name) == stem_key(file.name):
            names = [name]
        elif name and not self._xml_files.find(name, [file.parent]):
            names = [file.name, name]
        else:
            names = [file.name]
        bases = self._folders_for(file.parent)
        found = next(filter(None, (self._images.find(name, bases) for name in names)), None)
        if found:
            return found
        # A folder that is not named after a split may hold the XML files of them all.
        shared = self._tree.split_of(file.parent) is None
        searches = (self._images.search(f"{file.parent}/{name}", self._split, in_other_splits=shared) for name in names)
        return next(filter(None, searches), None)

    def of_listed(self, entry: Unlabelled) -> str | None:
        bases = self._tree.locate_folders(entry.project, "JPEGImages", "images", ".")
        return self._images.find(entry.name, bases) or self._images.search(entry.name, self._split)

    def _folders_for(self, folder: Path) -> list[Path]:
        if folder not in self._bases:
            bases = self._bases[folder] = [folder]
            for above in (folder, *folder.parents):
                if above.name.lower() in _XML_FOLDERS and above.parent.is_relative_to(self._tree.root):
                    below = folder.relative_to(above)
                    bases += self._tree.locate_folders(above.parent, f"JPEGImages/{below}", f"images/{below}")
        return self._bases[folder]
