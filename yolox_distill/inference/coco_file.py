"""Detections as a COCO dataset."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from itertools import count
from typing import Any, BinaryIO

from yolox_distill import __version__
from yolox_distill.inference.detector import Detections

Entry = dict[str, Any]


@dataclass(frozen=True)
class Finding:
    """What was detected in one image or frame."""

    file_name: str
    height: int
    width: int
    detections: Detections
    more: Mapping[str, Any] = field(default_factory=dict)  # further keys for the image's entry


def write_coco(file: BinaryIO, findings: Sequence[Finding], classes: Sequence[str], info: Mapping[str, Any]) -> None:
    """All ids count from 1. `info` names the "model", and says whatever else is to be known about the run."""
    now = datetime.now(timezone.utc)
    heading = {
        "description": f"Model-labelled by {info['model']}, with yolox-distill {__version__}",
        "model_labelled": True,
        "year": now.year,
        "date_created": now.isoformat(timespec="seconds"),
    }
    lists: dict[str, Iterable[Entry]] = {
        "licenses": [],
        "categories": ({"id": at, "name": name, "supercategory": ""} for at, name in enumerate(classes, 1)),
        "images": (
            {"id": at, "file_name": one.file_name, "height": one.height, "width": one.width, **one.more}
            for at, one in enumerate(findings, 1)
        ),
        "annotations": _annotations(findings),
    }
    # Entry by entry, since a long video's would fill the memory as one document. In ASCII, since many readers,
    # pycocotools among them, assume the system's encoding.
    file.write(f'{{"info": {json.dumps(heading | dict(info))}'.encode())
    for key, entries in lists.items():
        file.write(f',\n"{key}": ['.encode())
        file.writelines(f"{',' if at else ''}\n{json.dumps(entry)}".encode() for at, entry in enumerate(entries))
        file.write(b"\n]")
    file.write(b"}\n")


def _annotations(findings: Sequence[Finding]) -> Iterator[Entry]:
    ids = count(1)
    for image_id, finding in enumerate(findings, 1):
        found = finding.detections
        corners = found.boxes.astype(float).round(2).tolist()
        for (x1, y1, x2, y2), score, label in zip(corners, found.scores.tolist(), found.labels.tolist(), strict=True):
            width, height = round(x2 - x1, 2), round(y2 - y1, 2)
            yield {
                "id": next(ids),
                "image_id": image_id,
                "category_id": label + 1,
                "bbox": [x1, y1, width, height],
                "area": round(width * height, 2),
                "iscrowd": 0,
                "segmentation": [],  # empty, so that labelling tools make a rectangle
                "score": round(score, 6),
            }
