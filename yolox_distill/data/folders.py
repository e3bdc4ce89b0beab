"""Folders of images that have no labels."""

from pathlib import Path

from yolox_distill.data.formats.finder import IMAGE_SUFFIXES
from yolox_distill.data.formats.tree import Tree
from yolox_distill.errors import UserError


def image_files(folder: Path) -> list[Path]:
    """All images under the folder, but hidden ones: its own by name, then each subfolder's."""
    if not folder.is_dir():
        fault = f"{folder} is not a folder" if folder.exists() else f"There is no folder {folder}"
        raise UserError(f"{fault}. Name the folder that holds the images.")
    files = Tree(folder).files(IMAGE_SUFFIXES)
    if not files:
        raise UserError(f"{folder} holds no images, such as .jpg or .png files. Name the folder that does.")
    return files
