"""The small text files that name a dataset's splits or classes, and a note for each that was not followed."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from yolox_distill.data.classes import distinct_names
from yolox_distill.data.draft import Layout
from yolox_distill.data.formats.finder import Finder
from yolox_distill.data.formats.text import over_limit, read_lines, skim_text
from yolox_distill.data.formats.tree import Tree, file_name
from yolox_distill.data.images import IMAGE_SUFFIXES
from yolox_distill.data.limits import MAX_CLASSES, MAX_YAML_BYTES
from yolox_distill.data.splits import split_called, split_mentioned

EVERYTHING = "trainval"  # in place of a split, for a list of train and val together
IMAGE_NAME = re.compile(rf".+?({'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})(?=$|[\s,;])", re.IGNORECASE)
_CLASS_FILE = re.compile(
    r"(\w+_)?_?(class(es)?|categories|labels|names|(label|class)[_-]?(list|map|names))\.txt|.*\.(names|labels|pbtxt)"
)
_OTHER_LIST = re.compile(r"(class(es)?|categories|(label|class)[_-]?(list|map|names)|(\w+_)?splits?)\.(json|csv|ya?ml)")
_SUFFIXES = (".txt", ".csv", ".json", ".lst", ".names", ".labels", ".pbtxt", ".yaml", ".yml", ".data")
_NO_CLASSES = ("background", "_background_", "__background__", "__ignore__")
_YOLO_ROW = re.compile(r"\s*\d[\d.]*([\s,;]+-?[\d.][\d.e+-]*){4}")
_DARKNET_PATH = re.compile(r"^\s*(?:train|valid|names)\s*=\s*(.*\S)", re.MULTILINE)
_DATASET_KEY = re.compile(r"""(?:^|[{,\r])\s{0,8}["']?(?:names|nc)["']?\s*:""", re.MULTILINE | re.IGNORECASE)
_SPLIT_KEY = re.compile(r"""(?:^|[{,\r])\s{0,8}["']?(?:train|val|valid|names)["']?\s*:""", re.MULTILINE | re.IGNORECASE)
_OTHER_VOC_TASKS = ("segmentation", "layout", "action")
_CLASS_BYTES = 2**20
_START = 4096  # bytes, which tell what a file is


def split_lists(tree: Tree, top: Path, depth: int) -> dict[str, list[Path]]:
    """The text files that are named as a split's list, by split or under `EVERYTHING`."""
    lists = defaultdict(list)
    for file in tree.files({".txt"}, top, depth):
        # By whole name: train_val.txt is VOC's list for the class "train".
        stem = re.sub(r"[_-]?(list|set|files|images)$", "", file.stem.lower())
        if split := EVERYTHING if stem in ("trainval", "default") else split_called(stem):
            lists[split].append(file)
    return lists


def class_list(tree: Tree, layout: Layout, file_names: Collection[str]) -> tuple[str, ...] | None:
    """The classes in the first of these files that the dataset's root has, without a background class."""
    file = next(filter(None, (tree.locate(tree.root, name) for name in file_names)), None)
    if file is None:
        return None
    layout.used_files.add(file)
    names = [line for _, line in class_lines(file) if not line.startswith("#")]
    if file.name.lower() == "labelmap.txt":  # CVAT's, whose rows are name:colour:parts:actions
        names = [name.rsplit(":", 3)[0] for name in names]
    return distinct_names(name for name in names if name.strip().lower() not in _NO_CLASSES)


def class_lines(file: Path) -> list[tuple[int, str]]:
    """The lines of a class file that are not blank, with their numbers."""
    lines = list(read_lines(file))
    if len(lines) > MAX_CLASSES:
        raise over_limit(file, f"{MAX_CLASSES:,} classes")
    return lines


def holds_yolo_rows(file: Path) -> bool:
    """Whether a text file starts with a YOLO label, whatever it is called."""
    return bool(_YOLO_ROW.match(skim_text(file, _START)))


def is_description(file: Path) -> bool:
    """Whether this is a dataset's YAML file, even a damaged one, and not that of a model or a run."""
    text = skim_text(file, MAX_YAML_BYTES)
    return bool(_DATASET_KEY.search(text) and _SPLIT_KEY.search(text))


def note_unused(tree: Tree, layout: Layout, depth: int) -> None:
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
