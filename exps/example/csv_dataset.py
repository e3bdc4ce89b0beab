"""Boxes from CSV files: train.csv and val.csv, with the columns image, x1, y1, x2, y2 and label.

python tools/train.py -f exps/example/csv_dataset.py --data FOLDER
"""

import csv
from collections.abc import Iterator
from pathlib import Path

from yolox_distill.data.dataset import Dataset
from yolox_distill.exp import YoloxNano


def records(file: Path) -> Iterator[tuple[str, list[list[float]], list[str]]]:
    with file.open(newline="", encoding="utf-8-sig") as lines:
        for row in csv.DictReader(lines):
            yield row["image"], [[float(row[corner]) for corner in ("x1", "y1", "x2", "y2")]], [row["label"]]


class Exp(YoloxNano):
    data_dir = "datasets/my_csv"

    def get_data(self) -> Dataset:
        folder = Path(self.data_dir)
        return Dataset.from_records(
            {split: records(folder / f"{split}.csv") for split in ("train", "val")}, root=folder
        )
