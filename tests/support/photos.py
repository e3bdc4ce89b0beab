"""Generated photos that differ as real ones do, and datasets of them."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from yolox_distill.data.dataset import Dataset


def photo(seed, size=(128, 96)):
    rng = np.random.default_rng(seed)
    pixels = cv2.resize(rng.integers(30, 226, (6, 8, 3), dtype=np.uint8), size, interpolation=cv2.INTER_CUBIC)
    return Image.fromarray((pixels + rng.normal(0, 3, pixels.shape)).clip(0, 255).astype(np.uint8))


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def photos(folder, names, first_seed=0):
    return [save(photo(seed), folder / name) for seed, name in enumerate(names, first_seed)]


def dataset_of(**splits):
    """Each image has one box of one class."""
    return Dataset.from_records(
        {split: [(path, [[4, 4, 40, 30]], ["cat"]) for path in paths] for split, paths in splits.items()}
    )


def yolo_split(root, split, seeds, **options):
    """Writes images named by their seeds, each with one box."""
    for seed in seeds:
        save(photo(seed), root / split / "images" / f"{seed}.jpg", **options)
        (root / split / "labels").mkdir(exist_ok=True)
        (root / split / "labels" / f"{seed}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    return root


def names(table):
    return {Path(path).name for path in table.paths}


def numbers(table):
    return {int("".join(filter(str.isdigit, Path(path).stem))) for path in table.paths}
