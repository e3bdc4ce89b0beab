"""What `predict` and `label` share: a detector's pass over many frames, with its counts and its speed."""

import time
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

from loguru import logger

from yolox_distill.atomic import MARK_KEY, mark_of
from yolox_distill.errors import UserError
from yolox_distill.inference.detector import Detections, Detector
from yolox_distill.inference.exported import precision_name
from yolox_distill.inference.frames import Frame, Frames, ImageFiles
from yolox_distill.inference.hub_detector import HubDetector
from yolox_distill.progress import task
from yolox_distill.signals import StopRequest
from yolox_distill.text import counted, table

_LISTED_CLASSES = 20


class DetectionPass:
    """Runs a detector over one source. SIGINT and SIGTERM end it after a batch."""

    def __init__(self, detector: Detector | HubDetector, model: str) -> None:
        self.detector, self.model = detector, model
        self.stop = StopRequest(announce=False)
        self.signal_number = 0  # of the signal that ended it
        self.lost: Exception | None = None  # why a live source ended, to be raised once its results are saved
        self.done = 0
        self._objects: Counter[str] = Counter()
        self._seconds: defaultdict[str, float] = defaultdict(float)  # by stage

    def over(self, frames: Frames) -> Generator[tuple[Frame, Detections], None, None]:
        """Yields each frame with its detections. Close it, since it holds the signal handlers until then."""
        self._frames, batches = frames, frames.batches(self.detector.batch_size)
        with self.stop, task("Detecting", frames.total) as detecting:
            while batch := self._next(batches):
                if self.done and self.stop.signal_number and not frames.is_live:
                    self.signal_number = self.stop.signal_number
                    logger.warning(f"Stopped early. The results hold only {counted(self.done, frames.unit)}.")
                    return
                with self.timing("detecting"):
                    found = self.detector([frame.image for frame in batch])
                self._objects.update(name for one in found for name in one.names)
                yield from zip(batch, found, strict=True)
                self.done += len(batch)
                detecting.advance(len(batch))
                if frames.is_live:
                    detecting.show(f"{counted(len(found[0]), 'object')} in view. Ctrl-C stops and saves.")
            self.signal_number = self.stop.signal_number if frames.is_live else 0

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Adds the time inside to a stage of the summary."""
        start = time.perf_counter()
        yield
        self._seconds[stage] += time.perf_counter() - start

    def info(self, command: str) -> dict[str, Any]:
        """Returns what the COCO file says about the pass."""
        unreadable = self._frames.unreadable if isinstance(self._frames, ImageFiles) else []
        return {
            MARK_KEY: mark_of(command),
            "model": self.model,
            "confidence": self.detector.confidence,
            "precision": precision_name(self.detector.network, self.detector.precision),
            "complete": not (self.signal_number or self.lost),
            "unreadable": [str(file) for file in unreadable],
            "damaged_frames": self._frames.skipped["damaged frame"],
            "late_frames": self._frames.skipped["late frame"],
        }

    def summary(self) -> str:
        """Returns a table of the objects in the most frequent classes, the totals, and the speed of each stage."""
        counts, unit = self._objects, self._frames.unit
        rows = [[name, str(number)] for name, number in counts.most_common(_LISTED_CLASSES)]
        if rest := counts.most_common()[_LISTED_CLASSES:]:
            rows.append([f"{len(rest)} more", str(sum(number for _, number in rest))])
        total = f"{counted(counts.total(), 'object')} in {counted(self.done, unit)}"
        total += "".join(f"; {counted(number, what)} skipped" for what, number in (+self._frames.skipped).items())
        objects = f"{table(['class', 'objects'], rows)}\n{total}" if rows else f"{total}. A lower --conf finds more."
        return f"{objects}\n{self._speed()}"

    def _speed(self) -> str:
        stages: dict[str, float] = {}
        for stage, seconds in self._seconds.items():
            if stage == "detecting" and isinstance(self.detector, Detector):
                stages |= self.detector.seconds | {"NMS": seconds - sum(self.detector.seconds.values())}
            else:
                stages[stage] = seconds
        each = ", ".join(f"{stage} {1000 * seconds / self.done:.1f}" for stage, seconds in stages.items())
        return f"{self.done / sum(stages.values()):.1f} {self._frames.unit}s a second. In ms each: {each}"

    def _next(self, batches: Iterator[list[Frame]]) -> list[Frame]:
        try:
            with self.timing("waiting" if self._frames.is_live else "reading"):
                return next(batches, [])
        except UserError as error:
            if not (self._frames.is_live and self.done):
                raise
            self.lost = error
            return []
