"""YOLO label files, which hold a row for each box of one image."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from yolox_distill.data.draft import ORPHAN_NOTE, Claim, Draft, DraftBuilder, Notes
from yolox_distill.data.formats.class_files import CLASS_FILES, Names, class_of, holds_yolo_rows
from yolox_distill.data.formats.pairing import Finder, Pairing, Wanted, contested, pair, pair_written, wanted_at
from yolox_distill.data.formats.text import parse_number, read_lines, read_rows
from yolox_distill.data.formats.tree import Tree
from yolox_distill.errors import UserError

_LIST_FILES = ("train.txt", "val.txt", "valid.txt", "test.txt")
_LARGEST_FRACTION = 2  # a box may overhang its image, but past this the numbers are pixels
_SAMPLED_ROWS = 200  # which tell keypoints from polygons
_KEYPOINT_MARGIN = 0.1  # of a box's side, by which its keypoints may lie outside it


def read_yolo(tree: Tree, split: str, sources: Sequence[Path], names: Names | None, keypoints: bool | None) -> Draft:
    """Returns the draft of a split, whose `sources` are images and text files that list further ones.

    `keypoints` is whether long rows hold keypoints or polygons, where the YAML file says.
    """
    builder = DraftBuilder(f"the {split} split of {tree.root}", fractional=True)
    lists = [path for path in sources if path.suffix.lower() == ".txt"]
    listed = _listed_images(tree, lists, split, builder)
    images = list(dict.fromkeys([*(str(path) for path in sources if path not in lists), *filter(None, listed.paths)]))
    labels, by_name = _label_files(tree, images, split, builder.notes)
    files = [file for file in labels.values() if file]

    @cache
    def has_keypoints() -> bool:
        if keypoints is not None:
            return keypoints
        long_rows = ((where, row[1:]) for file in files for _, where, row in _rows(file) if len(row) > 6)
        return _are_keypoints(dict(islice(long_rows, _SAMPLED_ROWS)))

    for image, file in labels.items():
        builder.add_image(image, found=True, source=f"{file}, line")
        if file is None:
            builder.notes.add("images with no label file, used as background", image)
            continue
        for number, where, (label, *values) in _rows(file):
            name = class_of(label, names, where)
            builder.add_box(_corners(values, has_keypoints, where, builder.notes), name, number)
    if not lists:  # a list may well choose among a folder's labels
        _note_unused_labels(tree, files, len(labels), bool(by_name), builder.notes)
    unlabelled = [image for image, file in labels.items() if file is None]
    return replace(builder.finish(), label_files=files, unlabelled=unlabelled, by_name=listed.by_name | by_name)


def is_label_file(file: Path) -> bool:
    """Returns whether a text file may hold labels. One that is named like a list or a licence has to show some."""
    name = file.name.lower()
    other = name in CLASS_FILES or name in _LIST_FILES or name.startswith(("readme", "license", "licence"))
    return not other or holds_yolo_rows(file)


def _listed_images(tree: Tree, lists: list[Path], split: str, builder: DraftBuilder) -> Pairing:
    """Returns the images of the list files. Those that are not found are entered as missing."""
    finder = Finder(tree)
    lines = [(file, line) for file in lists for _, line in read_lines(file, any_size=True) if not line.startswith("#")]
    wanted = [wanted_at(finder, line, [file.parent, tree.root]) for file, line in lines]
    pairing = pair_written(finder, wanted, split, builder.notes)
    if lines and not any(pairing.paths):  # Darknet starts them at the working folder
        pairing = Pairing([finder.find(line, [Path.cwd()]) for _, line in lines], {})
        if any(pairing.paths):
            builder.notes.add("lists whose paths start at the working folder", lists[0])
    for (file, line), path in zip(lines, pairing.paths, strict=True):
        if path is None:
            builder.add_image(f"{line} in {file}", source=str(file))
    return pairing


def _label_files(
    tree: Tree, images: list[str], split: str, notes: Notes
) -> tuple[dict[str, str | None], dict[str, Claim]]:
    """Returns each image's label file, and the claims on those found by name. Masks that have none are left out."""
    finder, folders_for = Finder(tree, {".txt"}), cache(partial(_label_folders, tree))
    labels: dict[str, str | None] = {}
    owners: dict[str, str] = {}
    for image in images:
        path = Path(image)
        file = finder.find(f"{path.name}.txt", folders := folders_for(path.parent))
        file = file or finder.find(f"{path.stem}.txt", folders)
        if file is None and path.parent in tree.derived_folders:
            notes.add("masks and other pictures that are named after the photos, skipped", image)
            continue
        labels[image] = file
        if file and owners.setdefault(file, image) != image:
            raise contested(file, owners[file], image)
    if owners:
        return labels, {}
    wanted = [Wanted(image, str(Path(image).with_suffix(".txt")), None, exact=False) for image in labels]
    files, by_name = pair(finder, wanted, split, notes, "label files")
    return dict(zip(labels, files, strict=True)), by_name


def _label_folders(tree: Tree, folder: Path) -> list[Path]:
    twins = tree.twins(folder, ("images", "jpegimages"), ("labels",))
    return [*twins[:1], *tree.locate_folders(folder, ".", "labels")]


def _note_unused_labels(tree: Tree, files: list[str], image_count: int, by_name: bool, notes: Notes) -> None:
    used, images = set(map(Path, files)), Finder(tree)
    unused = [
        file
        for folder in sorted({file.parent for file in used})
        for file in tree.files({".txt"}, folder, depth=0)
        if file not in used and is_label_file(file)
        # A folder that is not paired with the images, nor named after a split, may hold the labels of them all.
        if not by_name or tree.split_of(folder) or not images.exists(file.name)
    ]
    if len(unused) > image_count:
        raise UserError(f"Most label files have no image, the first being {unused[0]}. Add the images.")
    unused += _orphaned_folders(tree, {file.parent for file in used})
    if unused:
        notes.add(ORPHAN_NOTE, unused[0], len(unused))


def _orphaned_folders(tree: Tree, used: set[Path]) -> Iterator[Path]:
    """Yields the label files in the folders beside those used, within one split, whose folder of images is gone."""
    places = {(folder.parent, tree.split_of(folder)) for folder in used}
    for folder in tree.folders():
        if folder not in used and (folder.parent, tree.split_of(folder)) in places:
            homes = [folder, *tree.twins(folder, ("labels",), ("images", "JPEGImages"))]
            if not any(map(tree.images, homes)):
                yield from filter(holds_yolo_rows, tree.files({".txt"}, folder, depth=0))


def _rows(file: str) -> Iterator[tuple[int, str, list[float]]]:
    """Yields each row's line, that line as a message names it, and its numbers."""
    for number, line in read_rows(Path(file)):
        fields = [field.strip(",") for field in re.split(r"[\s;]+", line) if field.strip(",")]
        if len(fields) < 5 and "," in line and ("." in line or len(fields) < 2):
            # Its commas part the fields, and do not mark decimals.
            fields = [field.strip() for field in line.rstrip(",").split(",")]
        where = f"{file}, line {number}"
        yield number, where, [parse_number(field.replace(",", "."), where) for field in fields or [line]]


def _corners(values: list[float], has_keypoints: Callable[[], bool], where: str, notes: Notes) -> list[float]:
    if len(values) in (4, 5) or (len(values) > 5 and has_keypoints()):
        if len(values) > 4:
            notes.add("rows with columns after the box, such as keypoints or a confidence, read without them", where)
        x, y, width, height = values = values[:4]
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    elif len(values) >= 6 and len(values) % 2 == 0:
        notes.add("polygons read as their boxes", where)
        corners = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    else:
        raise UserError(
            f"{where}: a row is 'class x y width height', or a class and a polygon's points, but this one "
            f"has {len(values) + 1} fields. Correct it, or for keypoints add kpt_shape to the YAML file."
        )
    if max(map(abs, values)) > _LARGEST_FRACTION:
        raise UserError(
            f"{where}: YOLO coordinates run from 0 to 1, but {max(values, key=abs):g} is here. Divide "
            "pixels by the image's width and height."
        )
    return corners


def _are_keypoints(rows: Mapping[str, list[float]]) -> bool:
    """Returns whether these rows, given by their location and without their class, are boxes followed by keypoints.

    Visibility flags prove it. Without them, rows that look more like keypoints than outlines stop the run.
    """
    if all(len(row) % 3 == 1 and set(row[6::3]) <= {0, 1, 2} for row in rows.values()):
        return True
    if len({len(row) for row in rows.values()}) > 1:  # only outlines differ in length
        return False
    values = np.array(list(rows.values())).clip(-1e6, 1e6)
    extra = values.shape[1] - 4
    for width in (width for width in (2, 3) if extra % width == 0 and extra >= 2 * width):
        points = values[:, 4:].reshape(len(values), -1, width)[..., :2]
        if _box_holds(values[:, :4], points).mean() >= 0.8 and _is_convex(values).mean() <= 0.5:
            raise UserError(
                f"{next(iter(rows))}: these rows look like a box followed by keypoints, and could also be polygons. "
                f"Add 'kpt_shape: [{extra // width}, {width}]' to the dataset's YAML file, or 'task: segment'."
            )
    return False


def _box_holds(boxes: NDArray[np.float64], points: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Returns, for each row, whether the box lies in the image and the points in the box. Absent points are 0 or -1."""
    centres, halves = boxes[:, None, :2], boxes[:, None, 2:] / 2
    in_image = (np.abs(centres - 0.5) + halves <= 0.51).all(axis=(1, 2))
    in_box = (np.abs(points - centres) <= halves * (1 + 2 * _KEYPOINT_MARGIN)).all(axis=2) | (points <= 0).all(axis=2)
    return np.asarray(in_image & (in_box.mean(axis=1) >= 0.8))


def _is_convex(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Returns which rows are convex when read as a polygon, as rotated boxes and simple outlines are."""
    if values.shape[1] % 2:
        return np.zeros(len(values), dtype=bool)
    points = values.reshape(len(values), -1, 2)
    edges = np.roll(points, -1, axis=1) - points
    following = np.roll(edges, -1, axis=1)
    turns = edges[..., 0] * following[..., 1] - edges[..., 1] * following[..., 0]
    return np.asarray((turns >= -1e-6).all(axis=1) | (turns <= 1e-6).all(axis=1))
