"""Choosing a run's trackers, and closing them however it ends."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from yolox_distill.extras import require
from yolox_distill.training.folder import RunFolder
from yolox_distill.training.remote_trackers import MlflowTracker, WandbTracker
from yolox_distill.training.trackers import JsonLinesTracker, TensorBoardTracker, Tracker

_REMOTE: dict[str, Callable[[Path, Mapping[str, Any]], Tracker]] = {
    "mlflow": MlflowTracker,
    "wandb": WandbTracker,
}


def check_installed(name: str) -> None:
    if name in _REMOTE:
        require(name, name, f"--logger {name}")


@contextmanager
def open_trackers(name: str, folder: RunFolder, start: int, settings: Mapping[str, Any]) -> Iterator[list[Tracker]]:
    """The one that `name` chooses, beside metrics.jsonl. `start` counts the steps that are done."""
    trackers: list[Tracker] = [JsonLinesTracker(folder.metrics, start)]
    if name in _REMOTE:
        trackers.append(_REMOTE[name](folder.path, settings))
    else:
        trackers.append(TensorBoardTracker(folder.path / "tensorboard", start))
    try:
        yield trackers
    except BaseException:
        for tracker in trackers:
            # A full disk must not hide the error that is being raised.
            with suppress(OSError):
                tracker.close(finished=False)
        raise
    for tracker in trackers:
        tracker.close(finished=True)
