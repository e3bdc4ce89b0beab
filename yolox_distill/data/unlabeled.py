"""Folders of images that have no labels, as a list of files or as an annotation table without boxes."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from loguru import logger

from yolox_distill.data.formats.tree import Tree
from yolox_distill.data.images import UnreadableImage, read_header
from yolox_distill.data.table import Annotations, TextColumn
from yolox_distill.errors import UserError
from yolox_distill.progress import track

# An empty file in each folder that `predict` has filled.
PREDICTIONS_MARK = ".yolox_distill_predictions"


def image_files(folder: Path) -> list[Path]:
    """Returns the images in the folder and then in its subfolders, without hidden ones or those that `predict` drew."""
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


def read_unlabeled(folder: Path, classes: Sequence[str]) -> Annotations:
    """Returns the readable images under `folder`, as a table without boxes."""
    paths = image_files(folder.expanduser().absolute())
    with ThreadPoolExecutor() as pool:
        headers = dict(
            zip(paths, track(pool.map(_size_or_fault, paths), "Reading the images", len(paths)), strict=True)
        )
    sizes = {path: size for path, size in headers.items() if isinstance(size, tuple)}
    faults = [fault for fault in headers.values() if isinstance(fault, str)]
    if len(faults) > len(sizes):
        raise UserError(f"{len(faults)} of the {len(paths)} images in {folder} are unreadable. {faults[0]}")
    if faults:
        logger.warning(f"{len(faults)} unreadable images in {folder} are left out. The first: {faults[0]}")
    return Annotations.without_boxes(tuple(classes), TextColumn(map(str, sizes)), np.array(list(sizes.values())))


def _size_or_fault(path: Path) -> tuple[int, int] | str:
    try:
        return read_header(str(path)).upright
    except UnreadableImage as error:
        return str(error)
