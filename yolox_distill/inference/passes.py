"""What `predict` and `label` share: a detector's pass over many images, and saving what it found as COCO JSON."""

import json
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timezone
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from loguru import logger
from numpy.typing import NDArray

from yolox_distill import __version__
from yolox_distill.atomic import MARK_KEY, explaining_failure, mark_of, replacing
from yolox_distill.data.images import UnreadableImage, read_image
from yolox_distill.errors import UserError
from yolox_distill.inference.detector import Detections, Detector
from yolox_distill.inference.hub_detector import HubDetector
from yolox_distill.progress import task
from yolox_distill.signals import StopRequest
from yolox_distill.text import table

Entry = dict[str, Any]
Key = TypeVar("Key")
Pixels = NDArray[Any]
# To be closed, since it holds the signal handlers and the progress bar until then.
Results = Generator[tuple[Key, Pixels, Detections], None, None]
_LISTED_CLASSES = 20
_PIXELS_IN_BATCH = 16_000_000  # eight frames of full HD


@dataclass(frozen=True)
class Finding:
    """What was detected in one image or frame."""

    file_name: str
    height: int
    width: int
    detections: Detections
    more: Mapping[str, Any] = field(default_factory=dict)  # further keys for the image's entry


def write_coco(file: BinaryIO, findings: Sequence[Finding], classes: Sequence[str], info: Mapping[str, Any]) -> None:
    """Writes a whole COCO dataset, with ids from 1. `info` names the "model", and may say more about the run."""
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


def has_coco_mark(path: Path, command: str) -> bool:
    """Returns whether this command wrote the COCO file. Only its first line, which holds `info`, is read."""
    with path.open("rb") as file:
        return bool(json.loads(file.readline().rstrip(b",\n") + b"}")["info"][MARK_KEY] == mark_of(command))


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


class DetectionPass:
    """Runs a detector over many images, skipping unreadable files. SIGINT and SIGTERM end it after a batch."""

    def __init__(self, detector: Detector | HubDetector, model: str, unit: str = "image") -> None:
        self.detector, self.model, self.unit = detector, model, unit
        self.unreadable: list[Path] = []
        self.signal_number = 0

    def over_files(self, files: Sequence[Path]) -> Results[Path]:
        return self.over(self._readable(files), len(files))

    def over(self, images: Iterable[tuple[Key, Pixels]], total: int | None) -> Results[Key]:
        done = 0
        with StopRequest(announce=False) as stop, task("Detecting", total) as detecting:
            for batch in _batches(images, self.detector.batch_size):
                if done and stop.signal_number:
                    self.signal_number = stop.signal_number
                    logger.warning(f"Stopped early. Only the {self.unit}s up to number {done} are in the results.")
                    return
                found = self.detector([pixels for _, pixels in batch])
                yield from ((key, pixels, one) for (key, pixels), one in zip(batch, found, strict=True))
                done += len(batch)
                detecting.advance(done + len(self.unreadable) - detecting.done)

    def save(self, findings: Sequence[Finding], path: Path, command: str) -> None:
        info = {
            MARK_KEY: mark_of(command),
            "model": self.model,
            "confidence": self.detector.confidence,
            "precision": self.detector.precision.name,
            "complete": not self.signal_number,
            "unreadable": [str(file) for file in self.unreadable],
        }
        with result_file(path) as temporary, temporary.open("wb") as file:
            write_coco(file, findings, self.detector.classes, info)

    def summary(self, findings: Sequence[Finding]) -> str:
        """Returns a table of the objects in the most frequent classes, and the totals."""
        counts = Counter(name for finding in findings for name in finding.detections.names)
        rows = [[name, str(number)] for name, number in counts.most_common(_LISTED_CLASSES)]
        if rest := counts.most_common()[_LISTED_CLASSES:]:
            rows.append([f"{len(rest)} more", str(sum(number for _, number in rest))])
        total = f"{_counted(counts.total(), 'object')} in {_counted(len(findings), self.unit)}"
        total += f"; {_counted(len(self.unreadable), 'unreadable file')} skipped" if self.unreadable else ""
        return f"{table(['class', 'objects'], rows)}\n{total}" if rows else f"{total}. A lower --conf finds more."

    def _readable(self, files: Sequence[Path]) -> Iterator[tuple[Path, Pixels]]:
        for file in files:
            try:
                pixels = read_image(str(file))
            except UnreadableImage as error:
                if len(files) == 1:
                    raise
                logger.warning(str(error))
                self.unreadable.append(file)
            else:
                yield file, pixels
        if len(self.unreadable) == len(files):
            raise UserError(f"None of the {len(files)} images can be read. Replace them.")


def _batches(images: Iterable[tuple[Key, Pixels]], most: int) -> Iterator[list[tuple[Key, Pixels]]]:
    """Yields batches of at most so many images. One ends early once its decoded images take much memory."""
    batch = []
    for image in images:
        batch.append(image)
        if len(batch) == most or sum(pixels.shape[0] * pixels.shape[1] for _, pixels in batch) >= _PIXELS_IN_BATCH:
            yield batch
            batch = []
    if batch:
        yield batch


@contextmanager
def result_file(path: Path) -> Iterator[Path]:
    """Gives a draft that becomes `path` once it is whole, for a file that is too large to build in memory."""
    with explaining_failure(path, "Make room, or name another --output."):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, keep_suffix=True) as draft:
            yield draft


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
