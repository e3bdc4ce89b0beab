"""Writing detections as a COCO dataset, of any length."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from yolox_distill import __version__
from yolox_distill.atomic import MARK_KEY, explaining_failure, mark_of, replacing
from yolox_distill.inference.detector import Detections

_REMEDY = "Make room, or name another --output."


class CocoFile:
    """A COCO dataset with ids from 1, written to `path` by `save`. Until then its entries wait on that disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with explaining_failure(path, _REMEDY):
            # Not the system's folder for temporary files, which may be in memory.
            nearest = next(folder for folder in path.absolute().parents if folder.is_dir())
            self._lists = {key: tempfile.TemporaryFile(dir=nearest) for key in ("images", "annotations")}  # noqa: SIM115
        self._counts = dict.fromkeys(self._lists, 0)

    def add(self, file_name: str, size: Sequence[int], found: Detections, **more: Any) -> None:
        """Adds an image of this height and width. `more` are further keys for its entry."""
        with explaining_failure(self.path, _REMEDY):
            self._append("images", file_name=file_name, height=size[0], width=size[1], **more)
            rows = (found.boxes.astype(float).round(2).tolist(), found.scores.tolist(), found.labels.tolist())
            for (x1, y1, x2, y2), score, label in zip(*rows, strict=True):
                width, height = round(x2 - x1, 2), round(y2 - y1, 2)
                self._append(
                    "annotations",
                    image_id=self._counts["images"],
                    category_id=label + 1,
                    bbox=[x1, y1, width, height],
                    area=round(width * height, 2),
                    iscrowd=0,
                    segmentation=[],  # empty, so that labelling tools make a rectangle
                    score=round(score, 6),
                )

    def save(self, classes: Sequence[str], info: Mapping[str, Any]) -> None:
        """Writes the whole file. `info` names the "model", and may say more about the run."""
        now = datetime.now(timezone.utc)
        heading = {
            "description": f"Model-labelled by {info['model']}, with yolox-distill {__version__}",
            "model_labelled": True,
            "year": now.year,
            "date_created": now.isoformat(timespec="seconds"),
        }
        categories = [{"id": at, "name": name, "supercategory": ""} for at, name in enumerate(classes, 1)]
        # In ASCII, since many readers, pycocotools among them, assume the system's encoding.
        with result_file(self.path) as draft, draft.open("wb") as file:
            file.write(f'{{"info": {json.dumps(heading | dict(info))},\n'.encode())
            file.write(f'"licenses": [],\n"categories": {json.dumps(categories)}'.encode())
            for key, entries in self._lists.items():
                file.write(f',\n"{key}": ['.encode())
                entries.seek(0)
                shutil.copyfileobj(entries, file)
                file.write(b"\n]")
            file.write(b"}\n")

    def close(self) -> None:
        for entries in self._lists.values():
            with suppress(OSError):  # On a full disk, closing tries the failed write again.
                entries.close()

    def _append(self, key: str, **entry: Any) -> None:
        self._counts[key] += 1
        number = self._counts[key]
        self._lists[key].write(f"{',' * (number > 1)}\n{json.dumps({'id': number, **entry})}".encode())


def has_coco_mark(path: Path, command: str) -> bool:
    """Returns whether this command wrote the COCO file. Only its first line, which holds `info`, is read."""
    with path.open("rb") as file:
        return bool(json.loads(file.readline().rstrip(b",\n") + b"}")["info"][MARK_KEY] == mark_of(command))


@contextmanager
def result_file(path: Path, *, in_place: bool = False) -> Iterator[Path]:
    """Gives a draft that becomes `path` once it is whole, or `path` itself, for a file too large for memory."""
    with explaining_failure(path, _REMEDY):
        path.parent.mkdir(parents=True, exist_ok=True)
        with nullcontext(path) if in_place else replacing(path, keep_suffix=True) as draft:
            yield draft
