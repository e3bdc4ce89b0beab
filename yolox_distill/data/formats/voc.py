"""Pascal VOC: its XML files, and which of them belong to which split."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from lxml import etree
from lxml.etree import _Element as Element

from yolox_distill.data.classes import class_name, distinct_names
from yolox_distill.data.draft import Draft, DraftBuilder, Layout
from yolox_distill.data.formats.finder import IMAGE_SUFFIXES, Finder, Tree, file_name, stem_key
from yolox_distill.data.formats.text import parse_flag, parse_number, read_bytes, read_lines
from yolox_distill.data.splits import split_called
from yolox_distill.errors import UserError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_XML_FOLDERS = ("annotations", "annotation", "labels", "xml", "xmls")
# Not one of an East Asian encoding, whose text can pass for UTF-8 by chance.
_DECLARATION = re.compile(rb"<\?xml\s(?![^>]*(gb|big5|euc|shift|sjis|cp9))[^>]*>", re.IGNORECASE)


class Unlabelled(NamedTuple):
    """An image that a list names, though it has no XML file."""

    name: str
    project: Path


def read_xml(path: Path) -> Element:
    """The root element, with tags in lower case and without namespaces. Nothing is expanded or fetched."""
    data = read_bytes(path)
    if data.decode(errors="ignore").encode() == data:  # editors save as UTF-8 and leave the old declaration
        data = _DECLARATION.sub(b"", data, count=1)
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(data, parser)
    except etree.XMLSyntaxError as error:
        problem = f"this is not valid XML ({parser.error_log[0].message.strip()})"
        raise UserError(f"{path}, line {error.lineno}: {problem}. Correct it, and save it as UTF-8.") from error
    doctype = root.getroottree().docinfo.internalDTD
    if doctype is not None and [*doctype.entities(), *root.iter(etree.Entity)]:
        raise UserError(f"{path}: XML entities are not accepted. Write their text in place.")
    for element in root.iter():
        element.tag = str(element.tag).rpartition("}")[2].lower()
    return root


def read_voc(tree: Tree, split: str, entries: Sequence[Path | Unlabelled]) -> Draft:
    """The draft of these XML files and background images."""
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
            builder.notes.add(f"XML files that start with <{root.tag!s}>, not VOC's <annotation>, skipped", entry)
            continue
        image = images.of_xml(entry, root.findtext("filename", "").strip())
        size = _side(root, "height", entry), _side(root, "width", entry)
        builder.add_image(image or f"the image of {entry}", found=bool(image), source=f"{entry}, line", size=size)
        # Direct children only: a <part> and an <attribute> have names and boxes of their own.
        for element in root.iterchildren("object"):
            _add_object(element, entry, builder)
    return builder.finish()


def _side(root: Element, tag: str, file: Path) -> float:
    return parse_number(root.findtext(f"size/{tag}", "").strip() or "0", f"{file}, <{tag}>")


def _add_object(element: Element, file: Path, builder: DraftBuilder) -> None:
    where = f"{file}, line {element.sourceline}"
    name, box = class_name(element.findtext("name", "")), element.find("bndbox")
    if not name:
        raise UserError(f"{where}: this <object> has no <name>. Add its class.")
    if box is None:
        builder.notes.add("objects with no <bndbox>, skipped", where)
        return
    corners = []
    for tag in _CORNERS:
        if (corner := box.find(tag)) is None:
            raise UserError(f"{file}, line {box.sourceline}: this <bndbox> has no <{tag}>. Add it.")
        corners.append(parse_number(corner.text or "", f"{file}, line {corner.sourceline}"))
    difficult = parse_flag(element.findtext("difficult"), f"{where}, <difficult>")
    builder.add_box(corners, name, element.sourceline or 0, difficult=difficult)


class _Images:
    """Finds the image of an XML file: the one of its own name, since <filename> and <path> go stale on renaming."""

    def __init__(self, tree: Tree, split: str) -> None:
        self._tree = tree
        self._split = split
        self._images = Finder(tree)
        self._xml_files = Finder(tree, {".xml"})
        self._twins = cache(tree.twins)

    def of_xml(self, file: Path, written: str) -> str | None:
        name = file_name(written)
        if stem_key(name) == stem_key(file.name):
            names = [name]
        elif name and not self._xml_files.find(name, [file.parent]):
            names = [file.name, name]
        else:
            names = [file.name]
        bases = [file.parent, *self._twins(file.parent, _XML_FOLDERS, ("JPEGImages", "images"))]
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


def voc_folder(tree: Tree, files: list[Path]) -> Layout:
    """The layout of a dataset of these XML files. Lists decide their splits, and else the names of folders."""
    layout = Layout("voc", tree.root, {}, _label_map(tree))
    splits = _listed(tree)
    listed = {entry for entries in splits.values() for entry in entries}
    for split, unlisted in tree.by_split(file for file in files if file not in listed).items():
        if split is None or split in splits:
            layout.notes.add("XML files that belong to no split, not read", unlisted[0], len(unlisted))
        else:
            splits[split] = [*unlisted]
    if not listed:
        labelled = {stem_key(file.name) for file in files}
        for image in tree.files(IMAGE_SUFFIXES):
            if stem_key(image.name) not in labelled:
                layout.notes.add("images with no XML file of their name, skipped unless one names them", image)
    for split, entries in splits.items():
        layout.readers[split] = partial(read_voc, tree, split, entries)
    return layout


def _listed(tree: Tree) -> dict[str, list[Path | Unlabelled]]:
    """The entries of the lists under ImageSets/. A VOCdevkit's years are joined."""
    finder = Finder(tree, {".xml"})
    splits: dict[str, list[Path | Unlabelled]] = {}
    for folder in tree.folders():
        if folder.name.lower() != "imagesets":
            continue
        bases = tree.locate_folders(folder.parent, "Annotations", ".")
        for split, names in _lists(tree, tree.locate_folders(folder, "Main", ".")[0]).items():
            for name in names:
                file = finder.find(name, bases) or finder.search(name, split)
                splits.setdefault(split, []).append(Path(file) if file else Unlabelled(name, folder.parent))
    return splits


def _lists(tree: Tree, folder: Path) -> dict[str, list[str]]:
    names: dict[str, list[str]] = defaultdict(list)
    for file in tree.files({".txt"}, folder, depth=0):
        # By whole name: train_val.txt is VOC's list for the class "train".
        split = "all" if file.stem.lower() in ("trainval", "default") else split_called(file.stem)
        if split:
            names[split] += (line for _, line in read_lines(file, any_size=True))
    everything = names.pop("all", [])
    if not names["train"]:
        validation = set(names["val"])
        names["train"] = [name for name in everything if name not in validation]
    return {split: list(dict.fromkeys(listed)) for split, listed in names.items() if listed}


def _label_map(tree: Tree) -> tuple[str, ...] | None:
    """CVAT's class list, whose rows are name:colour:parts:actions."""
    file = tree.locate(tree.root, "labelmap.txt")
    if file is None:
        return None
    names = [line.rsplit(":", 3)[0] for _, line in read_lines(file) if not line.startswith("#")]
    return distinct_names(name for name in names if name.strip().lower() != "background")
