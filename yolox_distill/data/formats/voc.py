"""Pascal VOC: its XML files, and which of them belong to which split."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple
from xml.parsers import expat

from yolox_distill.data.classes import class_name, distinct_names
from yolox_distill.data.draft import Draft, DraftBuilder, Layout
from yolox_distill.data.formats.finder import IMAGE_SUFFIXES, Finder, Tree, file_name, stem_key
from yolox_distill.data.formats.text import parse_flag, parse_number, read_lines, read_text
from yolox_distill.data.limits import MAX_NESTING
from yolox_distill.data.splits import split_called
from yolox_distill.errors import UserError


@dataclass(slots=True)
class Element:
    tag: str  # in lower case, without a namespace prefix
    line: int
    pieces: list[str] = field(default_factory=list)
    children: list["Element"] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces).strip()

    def child(self, tag: str) -> "Element | None":
        return next((child for child in self.children if child.tag == tag), None)

    def text_of(self, tag: str) -> str:
        child = self.child(tag)
        return child.text if child else ""


def read_xml(path: Path) -> Element:
    """The root element. Entities are refused, so nothing is expanded or fetched."""
    text = read_text(path)
    body = text.lstrip()
    skipped = text.count("\n", 0, len(text) - len(body))
    parser = expat.ParserCreate()
    open_elements = [Element("", 0)]

    def start(tag: str, _attributes: object) -> None:
        element = Element(tag.rpartition(":")[2].lower(), parser.CurrentLineNumber + skipped)
        if len(open_elements) > MAX_NESTING:
            raise UserError(f"{path}, line {element.line}: elements nest over {MAX_NESTING} deep. Is it VOC XML?")
        open_elements[-1].children.append(element)
        open_elements.append(element)

    def refuse_entity(*_declaration: object) -> None:
        line = parser.CurrentLineNumber + skipped
        raise UserError(f"{path}, line {line}: XML entities are not accepted. Write their text in place.")

    parser.buffer_text = True
    parser.StartElementHandler = start
    parser.EndElementHandler = lambda _tag: open_elements.pop()
    parser.CharacterDataHandler = lambda piece: open_elements[-1].pieces.append(piece)
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
    try:
        parser.Parse(body, True)
    except expat.ExpatError as error:
        where, problem = f"{path}, line {error.lineno + skipped}", expat.ErrorString(error.code)
        raise UserError(f"{where}: this is not valid XML ({problem}). Correct it, or export it again.") from error
    return open_elements[0].children[0]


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


def voc_folder(tree: Tree, files: list[Path]) -> Layout:
    layout = Layout("voc", tree.root, {}, _label_map(tree))
    splits = _listed(tree)
    listed = {entry for entries in splits.values() for entry in entries}
    by_folder = defaultdict(list)
    for file in files:
        if file not in listed:
            by_folder[file.parent].append(file)

    settled = set(splits)
    named = {folder: tree.split_of(folder) for folder in by_folder}
    spare = None if "train" in named.values() else "train"
    for folder, unlisted in by_folder.items():
        split = named[folder] or spare
        if split is None or split in settled:
            layout.notes.add("XML files that belong to no split, not read", unlisted[0], len(unlisted))
        else:
            splits.setdefault(split, []).extend(unlisted)

    if not listed:
        _note_unlabelled_images(tree, files, layout)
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


def _note_unlabelled_images(tree: Tree, files: list[Path], layout: Layout) -> None:
    labelled = {stem_key(file.name) for file in files}
    for image in tree.files(IMAGE_SUFFIXES):
        if stem_key(image.name) not in labelled:
            layout.notes.add("images with no XML file of their name, skipped unless one names them", image)
