"""The thorough look at a dataset that training has no time for: every image is decoded."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from yolox_distill.data.dataset import Dataset
from yolox_distill.data.images import UnreadableImage, read_image
from yolox_distill.data.table import Annotations, boxes_per_class, plain_text
from yolox_distill.errors import UserError

_EXAMPLES = 10
_THREADS = 4  # each holds one decoded image


@dataclass(frozen=True)
class DataReport:
    dataset: Dataset
    unreadable: dict[str, str]  # the message, by path
    duplicates: list[dict[str, str]]  # paths with the same pixels, under "train" and under "val" or "test"

    def text(self) -> str:
        """The dataset's summary, and what decoding found."""
        pairs = [" = ".join(pair.values()) for pair in self.duplicates]
        lines = [
            *_listed("Images that cannot be decoded", list(self.unreadable.values())),
            *_listed("Images of val or test that are also in train", pairs),
        ]
        return f"{self.dataset.summary()}\n{plain_text(lines)}"

    def to_json(self) -> dict[str, Any]:
        """Plain types, ready for `json.dump`."""
        return {
            "format": self.dataset.format,
            "root": str(self.dataset.root),
            "classes": list(self.dataset.classes),
            "splits": {split: _counts(table) for split, table in self.dataset.tables().items()},
            "notes": [{"scope": scope, **asdict(note)} for scope, note in self.dataset.notes()],
            "unreadable": list(self.unreadable),
            "duplicates": self.duplicates,
        }


def check_dataset(dataset: Dataset) -> DataReport:
    """Without a val split, the share that training would hold out is compared with the rest."""
    tables = dataset.tables()
    if list(tables) == ["train"]:
        with suppress(UserError):  # too small to hold anything out, which need not stop a check
            tables["train"], tables["val"] = dataset.for_training()
    unreadable = {}
    duplicates = []
    in_train: dict[bytes, str] = {}
    with ThreadPoolExecutor(_THREADS) as pool:
        for split, table in tables.items():  # train comes first
            for image, result in enumerate(pool.map(partial(_fingerprint, table), range(len(table)))):
                path = table.paths[image]
                if isinstance(result, str):
                    unreadable[path] = result
                elif split == "train":
                    in_train.setdefault(result, path)
                elif result in in_train:
                    duplicates.append({"train": in_train[result], split: path})
    return DataReport(dataset, unreadable, duplicates)


def _fingerprint(table: Annotations, image: int) -> bytes | str:
    """A hash of the pixels, or why there are none."""
    try:
        pixels = read_image(table.paths[image])
    except UnreadableImage as error:
        return str(error)
    digest = hashlib.sha256(str(pixels.shape).encode())
    digest.update(pixels.data)
    return digest.digest()


def _counts(table: Annotations) -> dict[str, Any]:
    by_class = dict(zip(table.classes, boxes_per_class(table), strict=True))
    return {"images": len(table), "boxes": len(table.boxes), "boxes_per_class": by_class}


def _listed(title: str, findings: list[str]) -> list[str]:
    rest = [f"  and {len(findings) - _EXAMPLES:,} more"] if len(findings) > _EXAMPLES else []
    return [f"{title}: {len(findings):,}", *(f"  {finding}" for finding in findings[:_EXAMPLES]), *rest]
