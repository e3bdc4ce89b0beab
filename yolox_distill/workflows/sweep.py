"""What `predict` and `label` share: a detector's pass over many images, and saving what it found."""

import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import rich.progress
from loguru import logger
from numpy.typing import NDArray

from yolox_distill.atomic import explaining_failure, replacing
from yolox_distill.console import console
from yolox_distill.data.images import UnreadableImage, read_image
from yolox_distill.errors import UserError
from yolox_distill.inference.coco_file import Finding, write_coco
from yolox_distill.inference.detector import Detections, Detector
from yolox_distill.inference.hub_detector import HubDetector
from yolox_distill.text import table
from yolox_distill.training.signals import StopRequest

Key = TypeVar("Key")
Pixels = NDArray[Any]
# To be closed, since it holds the signal handlers and the progress bar until then.
Results = Generator[tuple[Key, Pixels, Detections], None, None]
_SECONDS_BETWEEN_LINES = 30
_LISTED_CLASSES = 20


@dataclass(frozen=True)
class Outcome:
    output: Path
    findings: Sequence[Finding]
    classes: Sequence[str]
    unreadable: Sequence[Path]
    signal_number: int  # of the signal that stopped the pass early, or 0

    def summary(self, unit: str = "image") -> str:
        labels = np.concatenate([finding.detections.labels for finding in self.findings])
        counts = np.bincount(labels, minlength=len(self.classes))
        order = [label for label in np.argsort(-counts, kind="stable") if counts[label]]
        rows = [[self.classes[label], str(counts[label])] for label in order[:_LISTED_CLASSES]]
        if rest := order[_LISTED_CLASSES:]:
            rows.append([f"{len(rest)} more", str(counts[rest].sum())])
        total = f"{_counted(len(labels), 'object')} in {_counted(len(self.findings), unit)}"
        total += f"; {_counted(len(self.unreadable), 'unreadable file')} skipped" if self.unreadable else ""
        return f"{table(['class', 'objects'], rows)}\n{total}" if rows else f"{total}. A lower --conf finds more."


class Sweep:
    """Passes over unreadable files with a warning. SIGINT and SIGTERM end it after the batch at hand."""

    def __init__(self, detector: Detector | HubDetector, model: str) -> None:
        self.detector, self.model = detector, model
        self.unreadable: list[Path] = []
        self.signal_number = 0

    def over_files(self, files: Sequence[Path]) -> Results[Path]:
        return self.over(self._readable(files), len(files))

    def over(self, images: Iterable[tuple[Key, Pixels]], total: int | None) -> Results[Key]:
        remaining, done, last_line = iter(images), 0, time.monotonic()
        bar = rich.progress.Progress(console=console, transient=True, disable=not console.is_terminal)
        task = bar.add_task("detecting", total=total)
        with StopRequest(announce=False) as stop, bar:
            while batch := list(islice(remaining, self.detector.batch_size)):
                if done and stop.signal_number:
                    self.signal_number = stop.signal_number
                    return
                keys, pixels = zip(*batch, strict=True)
                yield from zip(keys, pixels, self.detector(list(pixels)), strict=True)
                done += len(batch)
                bar.update(task, completed=done + len(self.unreadable))
                if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                    last_line = time.monotonic()
                    logger.info(f"{done} of {total} done" if total else f"{done} done")

    def save(self, findings: Sequence[Finding], path: Path) -> Outcome:
        info = {
            "model": self.model,
            "confidence": self.detector.confidence,
            "precision": self.detector.precision.name,
            "complete": not self.signal_number,
            "unreadable": [str(file) for file in self.unreadable],
        }
        with result_file(path) as temporary, temporary.open("wb") as file:
            write_coco(file, findings, self.detector.classes, info)
        return Outcome(path, findings, self.detector.classes, self.unreadable, self.signal_number)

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


@contextmanager
def result_file(path: Path) -> Iterator[Path]:
    """A draft to write `path` through. Waiting for the disk after each of many pictures would slow the pass."""
    with explaining_failure(path, "Make room, or name another --output."):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, keep_suffix=True, sync=False) as draft:
            yield draft


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
