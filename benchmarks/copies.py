"""The time to part generated datasets into train and val with no picture on both sides, first and from the cache.

    python benchmarks/copies.py [--images 10000 100000]

The images are JPEGs of 640x480 px. One in a hundred is a smaller, re-encoded copy of a val image, and must be found.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from loguru import logger
from measuring import hardware

from yolox_distill.data.splitting.partition import Images, partition
from yolox_distill.data.table import Annotations, TextColumn

_SIZE = (640, 480)
_VAL_EVERY, _COPY_EVERY = 10, 100


def write_image(root: Path, number: int) -> str:
    is_copy = number % _COPY_EVERY == 1  # of the image before it, which is in val
    rng = np.random.default_rng(number - is_copy)
    image = cv2.resize(rng.integers(256, size=(12, 16, 3), dtype=np.uint8), _SIZE, interpolation=cv2.INTER_CUBIC)
    if is_copy:
        image = cv2.resize(image, (416, 416), interpolation=cv2.INTER_AREA)
    cv2.imwrite(path := str(root / f"{number:06}.jpg"), image, [cv2.IMWRITE_JPEG_QUALITY, 60 if is_copy else 90])
    return path


def table_of(paths: list[str]) -> Annotations:
    blank = Annotations.without_boxes(("thing",), TextColumn(paths), np.tile(_SIZE[::-1], (len(paths), 1)))
    return blank.with_boxes(np.arange(len(paths)), np.tile([0, 0, 9, 9], (len(paths), 1)), np.zeros(len(paths)))


def seconds_to_part(tables: dict[str, Annotations]) -> tuple[float, int]:
    """Returns the time, and how many copies were kept apart from their originals."""
    start = time.perf_counter()
    train, val, _ = partition(
        {split: Images.of(table) for split, table in tables.items()}, Path(tables["train"].paths[0]).parent
    )
    seconds = time.perf_counter() - start
    numbers = [{int(Path(path).stem) for path in side.table.paths} for side in (train, val)]
    twins = [(number - 1, number) for number in range(1, max(map(max, numbers)), _COPY_EVERY)]
    return seconds, sum(bool(numbers[0].intersection(pair) and numbers[1].intersection(pair)) for pair in twins)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
    logger.remove()
    print(f"{hardware()}\n{'images':>8} {'val':>9} {'first, s':>9} {'cached, s':>10} {'copies missed':>14}")
    for count in parser.parse_args().images:
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
            paths = list(pool.map(partial(write_image, Path(folder)), range(count)))
            train = [path for number, path in enumerate(paths) if number % _VAL_EVERY]
            cases = {
                "given": {"train": table_of(train), "val": table_of(paths[::_VAL_EVERY])},
                "held out": {"train": table_of(paths)},
            }
            for name, tables in cases.items():
                os.environ["YOLOX_DISTILL_CACHE"] = str(Path(folder, name))
                (first, missed), (cached, _) = seconds_to_part(tables), seconds_to_part(tables)
                print(f"{count:>8} {name:>9} {first:>9.1f} {cached:>10.1f} {missed:>14}", flush=True)


if __name__ == "__main__":
    main()
