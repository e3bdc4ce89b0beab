"""Folders of images that have no labels."""

from pathlib import Path

from yolox_distill.data.formats.finder import IMAGE_SUFFIXES
from yolox_distill.data.formats.tree import Tree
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
    files = [file for file in tree.files(IMAGE_SUFFIXES) if file.parent not in drawn]
    if not files:
        raise UserError(f"{folder} holds no images, such as .jpg or .png files. Name the folder that does.")
    return files
