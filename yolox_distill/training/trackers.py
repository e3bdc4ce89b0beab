"""Where a run's figures go besides the log: metrics.jsonl, TensorBoard, MLflow and Weights & Biases."""

import json
import math
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from loguru import logger
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import RecordWriter

from yolox_distill.atomic import write_whole
from yolox_distill.errors import UserError, require
from yolox_distill.training.folder import RunFolder

_PROJECT = "yolox_distill"
_RETRY_MINUTES = 10
_MLFLOW_LONGEST_NAME, _MLFLOW_LONGEST_VALUE = 240, 6000


class Tracker:
    """A destination for a run's figures and pictures. Each method does nothing unless a subclass overrides it."""

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Records the figures of a step."""

    def log_picture(self, step: int, file: Path) -> None:
        """Records the JPEG `file`, whose stem names the series."""

    def close(self, finished: bool) -> None:
        """Ends the record, of a run that has `finished` or was cut short."""


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Returns the records of a metrics.jsonl, without the blank or broken lines that editors and kills leave."""
    records = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError):
            record = json.loads(line)
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                records.append(record)
    return records


class _LastSteps(dict[str, int]):
    """The last step at which each figure was sent, so that no tracker draws two values for one step."""

    def take_new(self, step: int, values: Mapping[str, float]) -> dict[str, float]:
        """Returns the figures that the tracker lacks at this step, and counts them as sent."""
        new = {name: value for name, value in values.items() if step > self.get(name, -1)}
        self.update(dict.fromkeys(new, step))
        return new


class JsonLinesTracker(Tracker):
    """Writes one JSON object a line. On resuming, it drops the lines of the steps that will be run again."""

    def __init__(self, path: Path, start: int) -> None:
        kept = [record for record in read_metrics(path) if start and record["step"] <= start]
        write_whole(path, "".join(f"{json.dumps(record)}\n" for record in kept).encode())
        self._path = path

    def log(self, step: int, values: Mapping[str, float]) -> None:
        with self._path.open("ab") as file:
            file.write(f"{json.dumps({'step': step, **values})}\n".encode())


class TensorBoardTracker(Tracker):
    """Writes TensorBoard's events in the calling thread. `SummaryWriter`'s own dies in a traceback on a full disk."""

    def __init__(self, folder: Path, start: int) -> None:
        folder.mkdir(exist_ok=True)
        self._records = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}").open("wb"))
        self._write(0, file_version="brain.Event:2")
        self._last_steps = _LastSteps()
        # At a START, TensorBoard drops what it has read from that step on. It passes over a run's first START, and
        # the earlier files may have none, so there are two. A run that starts at 0 logs step 0 again too.
        for _ in range(2):
            self._write(start + 1 if start else 0, session_log=SessionLog(status=SessionLog.START))

    def log(self, step: int, values: Mapping[str, float]) -> None:
        new = self._last_steps.take_new(step, values)
        self._write(step, summary=Summary(value=[{"tag": tag, "simple_value": value} for tag, value in new.items()]))

    def log_picture(self, step: int, file: Path) -> None:
        with Image.open(file) as picture:
            image = {"height": picture.height, "width": picture.width, "encoded_image_string": file.read_bytes()}
        self._write(step, summary=Summary(value=[{"tag": f"pictures/{file.stem}", "image": image}]))

    def close(self, finished: bool) -> None:
        self._records.close()

    def _write(self, step: int, **content: Any) -> None:
        self._records.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())
        self._records.flush()


class MlflowTracker(Tracker):
    """Logs to the server in MLFLOW_TRACKING_URI, or else to mlflow.db and mlruns/ beside the run folder.

    MLflow cannot drop a value, so a step that a resumed run repeats keeps its first ones.
    """

    def __init__(self, folder: Path, settings: Mapping[str, Any], upload_pictures: bool = False) -> None:
        import mlflow

        self._names: dict[str, str] = {}
        server, home = os.environ.get("MLFLOW_TRACKING_URI"), folder.absolute().parent
        self._client = mlflow.MlflowClient(server or f"sqlite:///{(home / 'mlflow.db').as_posix()}")
        id_file = folder / "mlflow_run_id.txt"
        if id_file.exists():
            self._run = id_file.read_text()
            self._client.update_run(self._run, status="RUNNING")
        else:
            self._create_run(id_file, None if server else (home / "mlruns").as_uri(), settings)
        run = self._client.get_run(self._run)
        histories = {name: self._client.get_metric_history(self._run, name) for name in run.data.metrics}
        self._last_steps = _LastSteps({name: max(one.step for one in points) for name, points in histories.items()})
        # Where files go is the experiment's choice: a local database may keep them in a bucket.
        self._takes_pictures = upload_pictures or urlparse(run.info.artifact_uri).scheme in ("", "file")

    def _create_run(self, id_file: Path, artifacts: str | None, settings: Mapping[str, Any]) -> None:
        from mlflow.entities import Param

        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        known = self._client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else self._client.create_experiment(name, artifacts)
        self._run = self._client.create_run(experiment, run_name=id_file.parent.name).info.run_id
        id_file.write_text(self._run)
        values = {self._name(key): str(value)[:_MLFLOW_LONGEST_VALUE] for key, value in settings.items()}
        self._client.log_batch(self._run, params=[Param(*entry) for entry in values.items()])

    def log(self, step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        new = self._last_steps.take_new(step, {self._name(name): value for name, value in values.items()})
        self._client.log_batch(self._run, [Metric(name, value, now, step) for name, value in new.items()])

    def log_picture(self, step: int, file: Path) -> None:
        if self._takes_pictures:
            self._client.log_artifact(self._run, str(file), "pictures")

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self._run, "FINISHED" if finished else "KILLED")

    def _name(self, name: str) -> str:
        """Returns `name` as MLflow allows it: a plain relative path of few signs, and not another figure's."""
        if name not in self._names:
            parts = [re.sub(r"[^\w\-. ]|^\.+|^$", "_", part) for part in name[:_MLFLOW_LONGEST_NAME].split("/")]
            allowed = "/".join(parts)
            while allowed in self._names.values():
                allowed += "_"
            self._names[name] = allowed
        return self._names[name]


class WandbTracker(Tracker):
    """Logs to Weights & Biases. As in MLflow, a step that a resumed run repeats keeps its first values."""

    def __init__(self, folder: Path, settings: Mapping[str, Any], upload_pictures: bool = False) -> None:
        import wandb

        self._takes_pictures = upload_pictures  # Offline too, since `wandb sync` sends all that was recorded.
        # In a file, since an offline run cannot be asked what it has.
        self._steps_file = folder / "wandb_last_steps.jsonl"
        self._last_steps = _LastSteps({record["name"]: record["step"] for record in read_metrics(self._steps_file)})
        id_file = folder / "wandb_run_id.txt"
        if not id_file.exists():
            id_file.write_text(secrets.token_hex(8))
        project = os.environ.get("WANDB_PROJECT", _PROJECT)
        try:
            self._run = wandb.init(
                project=project,
                name=folder.name,
                id=id_file.read_text(),
                resume="allow",
                dir=folder,
                config=dict(settings),
            )
        except wandb.Error as error:
            raise UserError(f"{error} Run `wandb login`, or set WANDB_MODE=offline.") from error
        # As a figure of its own, because wandb's own step does not go back when a run is resumed.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        if new := self._last_steps.take_new(step, values):
            self._run.log({"step": step, **new})
            lines = (f"{json.dumps({'name': name, 'step': last})}\n" for name, last in self._last_steps.items())
            write_whole(self._steps_file, "".join(lines).encode(), sync=False)

    def log_picture(self, step: int, file: Path) -> None:
        import wandb

        if self._takes_pictures:
            self._run.log({"step": step, f"pictures/{file.stem}": wandb.Image(str(file))})

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)


class _FailSafeTracker(Tracker):
    """Keeps the failures of a tracker from ending the run, whose own record is metrics.jsonl."""

    def __init__(self, name: str, start: Callable[[], Tracker]) -> None:
        self._name, self._start = name, start
        self._tracker: Tracker | None = None
        self._paused_until = -math.inf
        self._attempt(lambda tracker: None)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._attempt(lambda tracker: tracker.log(step, values))

    def log_picture(self, step: int, file: Path) -> None:
        # The monitor answers a refused picture by sending no more, which leaves the figures flowing.
        if self._tracker and time.monotonic() >= self._paused_until:
            self._tracker.log_picture(step, file)

    def close(self, finished: bool) -> None:
        try:
            if self._tracker:
                self._tracker.close(finished)
        except Exception as error:
            logger.warning(f"{self._name} could not finish its record: {error}")

    def _attempt(self, action: Callable[[Tracker], None]) -> None:
        if time.monotonic() < self._paused_until:
            return
        try:
            self._tracker = self._tracker or self._start()
            action(self._tracker)
        except Exception as error:  # each library has types of its own
            # A server that is down can hold up each call for minutes.
            self._paused_until = time.monotonic() + 60 * _RETRY_MINUTES
            logger.warning(
                f"{self._name} failed, and is left out for {_RETRY_MINUTES} minutes. Training goes on, and "
                f"metrics.jsonl has every figure. The cause: {error}"
            )


_REMOTE: dict[str, Callable[[Path, Mapping[str, Any], bool], Tracker]] = {
    "mlflow": MlflowTracker,
    "wandb": WandbTracker,
}


def check_installed(name: str) -> None:
    if name in _REMOTE:
        require(name, name, f"--logger {name}")


@contextmanager
def open_trackers(
    name: str, folder: RunFolder, start: int, settings: Mapping[str, Any], upload_pictures: bool = False
) -> Iterator[list[Tracker]]:
    """Opens metrics.jsonl and the tracker that `name` chooses. `start` counts the steps that are done."""

    def start_chosen() -> Tracker:
        if name in _REMOTE:
            return _REMOTE[name](folder.path, settings, upload_pictures)
        return TensorBoardTracker(folder.path / "tensorboard", start)

    metrics, chosen, finished = JsonLinesTracker(folder.metrics, start), _FailSafeTracker(name, start_chosen), False
    try:
        yield [metrics, chosen]
        finished = True
    finally:
        chosen.close(finished)
