"""Writes a dataset of small objects in 16:9 frames, by joining BCCD's images four across and three down.

A frame holds images of one split only. Train has each image in several arrangements; val and test have each once.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from measuring import assets

from yolox_distill.data.dataset import open_dataset
from yolox_distill.data.images import read_image
from yolox_distill.data.loading.source import PADDING
from yolox_distill.data.table import Annotations

ROWS, COLUMNS = 3, 4
HEIGHT, WIDTH = 1080, 1920
ARRANGEMENTS = 6


def joined(table: Annotations, images: Sequence[int]) -> tuple[np.ndarray, str]:
    """Returns one frame of these images, grey where they run out, and its labels as YOLO's text."""
    frame, lines = np.full((HEIGHT, WIDTH, 3), PADDING, np.uint8), []
    height, width = HEIGHT // ROWS, WIDTH // COLUMNS
    for place, image in enumerate(images):
        row, column = divmod(place, COLUMNS)
        pixels = read_image(table.paths[image], table.size(image))
        cell = frame[row * height : (row + 1) * height, column * width : (column + 1) * width]
        cell[:] = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
        rows = table.rows(image)
        corners = (table.boxes[rows].reshape(-1, 2, 2) / table.size(image)[::-1] + (column, row)) / (COLUMNS, ROWS)
        for label, (low, high) in zip(table.labels[rows], corners, strict=True):
            lines.append("{} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(label, *(low + high) / 2, *(high - low)))
    return frame, "".join(lines)


def write_wide_set(folder: Path) -> None:
    dataset, rng, count = open_dataset(assets() / "data/bccd"), np.random.default_rng(0), ROWS * COLUMNS
    # The partition has already taken the copies of scored images out of train.
    tables = dict(zip(("train", "val"), dataset.for_training(), strict=True)) | {"test": dataset.split("test")}
    for split, table in tables.items():
        table = table.keeping(table.learnt)
        orders = [rng.permutation(len(table)) for _ in range(ARRANGEMENTS if split == "train" else 1)]
        end = len(table) - len(table) % count if split == "train" else len(table)
        frames = [order[first : first + count].tolist() for order in orders for first in range(0, end, count)]
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True, exist_ok=True)
        for number, images in enumerate(frames):
            frame, labels = joined(table, images)
            cv2.imwrite(str(folder / "images" / split / f"{split}_{number:03}.jpg"), frame)
            (folder / "labels" / split / f"{split}_{number:03}.txt").write_text(labels)
        print(f"{split}: {len(frames)} frames of {len(table)} images")
    splits = "".join(f"{split}: images/{split}\n" for split in tables)
    (folder / "data.yaml").write_text(f"{splits}names: [{', '.join(dataset.classes)}]\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    write_wide_set(parser.parse_args().folder)
