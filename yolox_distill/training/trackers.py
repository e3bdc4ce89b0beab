"""Where a run's figures go, besides the log."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from torch.utils.tensorboard import SummaryWriter


class Tracker(Protocol):
    def log(self, step: int, values: Mapping[str, float]) -> None: ...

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

    def close(self, finished: bool) -> None:
        self._file.close()


class TensorBoardTracker:
    def __init__(self, folder: Path, start: int) -> None:
        self._writer = SummaryWriter(str(folder), purge_step=start + 1 if start else None)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self, finished: bool) -> None:
        self._writer.close()
