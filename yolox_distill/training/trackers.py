"""Where a run's figures go, besides the log."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter


class Tracker(Protocol):
    def log(self, step: int, values: Mapping[str, float]) -> None: ...

    def log_picture(self, step: int, file: Path) -> None:
        """`file` is a JPEG, and its stem names the series."""

    def close(self, finished: bool) -> None: ...


class JsonLinesTracker:
    """One JSON object a line. On resuming, it drops the lines of the steps that will be run again."""

    def __init__(self, path: Path, start: int) -> None:
        self._file = path.open("ab+")
        self._file.seek(0)
        kept = 0
        for line in self._file:
            # A killed run can leave half a line.
            if not line.endswith(b"\n") or json.loads(line)["step"] > start:
                break
            kept += len(line)
        self._file.truncate(kept)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._file.write(f"{json.dumps({'step': step, **values})}\n".encode())
        self._file.flush()

    def log_picture(self, step: int, file: Path) -> None:
        """The picture is in the run folder already."""

    def close(self, finished: bool) -> None:
        self._file.close()


class TensorBoardTracker:
    def __init__(self, folder: Path, start: int) -> None:
        self._writer = SummaryWriter(str(folder), purge_step=start + 1 if start else None)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def log_picture(self, step: int, file: Path) -> None:
        # Not add_image, whose PNG is many times the size.
        with Image.open(file) as picture:
            image = Summary.Image(
                height=picture.height, width=picture.width, colorspace=3, encoded_image_string=file.read_bytes()
            )
        summary = Summary(value=[Summary.Value(tag=f"pictures/{file.stem}", image=image)])
        self._writer._get_file_writer().add_summary(summary, step)

    def close(self, finished: bool) -> None:
        self._writer.close()
