"""Folders of images that have no labels, as a list of files or as an annotation table without boxes."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from loguru import logger

from yolox_distill.data.formats.tree import Tree
from yolox_distill.data.images import UnreadableImage, read_header
from yolox_distill.data.table import Annotations, TextColumn
from yolox_distill.errors import UserError

# An empty file in each folder that `predict` has filled.
PREDICTIONS_MARK = ".yolox_distill_predictions"


def image_files(folder: Path) -> list[Path]:
    """All images under the folder, but hidden ones and those that `predict` drew: its own, then each subfolder's."""
    if not folder.is_dir():
        fault = f"{folder} is not a folder" if folder.exists() else f"There is no folder {folder}"
        raise UserError(f"{fault}. Name the folder that holds the images.")
    tree = Tree(folder)
    drawn: set[Path] = set()
    for inner in tree.folders():
        if inner != folder and (inner.parent in drawn or any(inner.glob(PREDICTIONS_MARK))):
            drawn.add(inner)
    files = [file for file in tree.images() if file.parent not in drawn]
    if not files:
        raise UserError(f"{folder} holds no images, such as .jpg or .png files. Name the folder that does.")
    return files


def read_unlabeled(folder: Path, classes: Sequence[str], scored: Iterable[Annotations] = ()) -> Annotations:
    """The readable images under `folder`, but for those in the `scored` splits, whose scores they would inflate."""
    found = image_files(folder.expanduser().absolute())
    taken = {_file_identity(Path(path)) for table in scored for path in table.paths} - {None}
    paths = [path for path in found if not taken or _file_identity(path) not in taken]
    if not paths:
        raise UserError(f"Every image in {folder} is a validation or test image. Name a folder of other images.")
    if len(paths) < len(found):
        logger.warning(f"{len(found) - len(paths)} images in {folder} are validation or test images, and are left out")

    with ThreadPoolExecutor() as pool:
        headers = dict(zip(paths, pool.map(_size_or_fault, paths), strict=True))
    sizes = {path: size for path, size in headers.items() if isinstance(size, tuple)}
    faults = [fault for fault in headers.values() if isinstance(fault, str)]
    if len(faults) > len(sizes):
        raise UserError(f"{len(faults)} of the {len(paths)} images in {folder} are unreadable. {faults[0]}")
    if faults:
        logger.warning(f"{len(faults)} unreadable images in {folder} are left out. The first: {faults[0]}")
    return Annotations.without_boxes(tuple(classes), TextColumn(map(str, sizes)), np.array(list(sizes.values())))


def _file_identity(path: Path) -> object:
    """A key for the file that is the same through any link. Some network drives number no files."""
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()


def _size_or_fault(path: Path) -> tuple[int, int] | str:
    try:
        return read_header(str(path)).upright
    except UnreadableImage as error:
        return str(error)
