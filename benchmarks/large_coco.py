"""Time and memory to load a generated COCO file, beside pycocotools' time to index it.

    python benchmarks/large_coco.py [--images 120000] [--repeats 3] [--masks]

It runs at the full size and at a tenth, each load in a fresh process. Memory figures need Linux.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools.coco import COCO

from yolox_distill.data.dataset import open_dataset

BOXES_PER_IMAGE = 860_000 / 120_000
ANNOTATIONS = "annotations/instances_train2017.json"


def generate(root: Path, images: int, masks: bool) -> None:
    (root / "annotations").mkdir()
    (root / "train2017").mkdir()
    names = [f"{index:012}.jpg" for index in range(images)]
    for index, name in enumerate(names):
        if index % 1000 == 0:  # file systems limit the links to one file
            original = root / "train2017" / name
            Image.new("RGB", (640, 480)).save(original)
        else:
            os.link(original, root / "train2017" / name)

    random = np.random.default_rng(0)
    count = round(images * BOXES_PER_IMAGE)
    boxes = random.uniform(1, [320, 240, 320, 240], (count, 4)).round(2).tolist()
    owners, labels = random.integers(images, size=count).tolist(), random.integers(80, size=count).tolist()
    outline = {"segmentation": [random.uniform(1, 480, 48).round(2).tolist()]} if masks else {}
    document = {
        "images": [{"id": at, "file_name": name, "height": 480, "width": 640} for at, name in enumerate(names)],
        "annotations": [
            {"id": at + 1, "image_id": owner, "category_id": label, "bbox": box, "iscrowd": 0}
            | {"area": round(box[2] * box[3], 2), **outline}
            for at, (owner, label, box) in enumerate(zip(owners, labels, boxes, strict=True))
        ],
        "categories": [{"id": label, "name": f"class {label}"} for label in range(80)],
    }
    (root / ANNOTATIONS).write_text(json.dumps(document))


def load_ours(root: Path) -> object:
    dataset = open_dataset(root)
    dataset.split("train")
    return dataset


def load_pycocotools(root: Path) -> object:
    with contextlib.redirect_stdout(io.StringIO()):
        return COCO(root / ANNOTATIONS)


def megabytes(field: str) -> float:
    match = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(match[1]) / 1024 if match else float("nan")


def measure(load: Callable[[Path], object], root: Path) -> tuple[float, float, float, float]:
    """Wall and CPU seconds, and the megabytes by which the process has grown afterwards and at its peak."""
    before, wall, cpu = megabytes("VmRSS"), time.perf_counter(), time.process_time()
    _held = load(root)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return wall, cpu, megabytes("VmRSS") - before, megabytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, default=120_000)
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    parser.add_argument("--masks", action="store_true", help="give each box a polygon, as COCO itself does")
    arguments = parser.parse_args()

    print(f"{'images':>8} {'reader':<14} {'wall s':>7} {'CPU s':>7} {'held MB':>8} {'peak MB':>8}")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for images in (arguments.images // 10, arguments.images):
            with tempfile.TemporaryDirectory() as folder:
                pool.apply(generate, (Path(folder), images, arguments.masks))
                for name, load in {"pycocotools": load_pycocotools, "yolox_distill": load_ours}.items():
                    runs = [pool.apply(measure, (load, Path(folder))) for _ in range(arguments.repeats)]
                    wall, cpu, held, peak = np.median(runs, axis=0)
                    print(f"{images:>8} {name:<14} {wall:>7.2f} {cpu:>7.2f} {held:>8.0f} {peak:>8.0f}")


if __name__ == "__main__":
    main()
