"""Where a run's figures go besides the log: metrics.jsonl, TensorBoard, MLflow and Weights & Biases."""

import json
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import RecordWriter

from yolox_distill.errors import UserError, require
from yolox_distill.training.folder import RunFolder

_PROJECT = "yolox_distill"


class Tracker(Protocol):
    def log(self, step: int, values: Mapping[str, float]) -> None: ...

    def log_picture(self, step: int, file: Path) -> None:
        """Records the JPEG `file`, whose stem names the series."""

    def close(self, finished: bool) -> None: ...


class JsonLinesTracker:
    """Writes one JSON object a line. On resuming, it drops the lines of the steps that will be run again."""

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
    """Writes TensorBoard's events itself: SummaryWriter's thread would end in a traceback on a full disk."""

    def __init__(self, folder: Path, start: int) -> None:
        folder.mkdir(exist_ok=True)
        self._records = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}").open("wb"))
        self._write(0, file_version="brain.Event:2")
        # TensorBoard then drops what earlier files hold from this step on.
        if start:
            self._write(start + 1, session_log=SessionLog(status=SessionLog.START))

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._write(step, summary=Summary(value=[{"tag": tag, "simple_value": value} for tag, value in values.items()]))

    def log_picture(self, step: int, file: Path) -> None:
        with Image.open(file) as picture:
            image = {"height": picture.height, "width": picture.width, "encoded_image_string": file.read_bytes()}
        self._write(step, summary=Summary(value=[{"tag": f"pictures/{file.stem}", "image": image}]))

    def close(self, finished: bool) -> None:
        self._records.close()

    def _write(self, step: int, **content: Any) -> None:
        self._records.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())
        self._records.flush()


class MlflowTracker:
    """Logs to the server in MLFLOW_TRACKING_URI, or else to mlflow.db and mlruns/ beside the run folder."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        import mlflow

        server, home = os.environ.get("MLFLOW_TRACKING_URI"), folder.absolute().parent
        self._client = mlflow.MlflowClient(server or f"sqlite:///{(home / 'mlflow.db').as_posix()}")
        id_file = folder / "mlflow_run_id.txt"
        if id_file.exists():
            self._run = id_file.read_text()
            self._client.update_run(self._run, status="RUNNING")
            return
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        known = self._client.get_experiment_by_name(name)
        artifacts = None if server else (home / "mlruns").as_uri()
        experiment = known.experiment_id if known else self._client.create_experiment(name, artifacts)
        self._run = self._client.create_run(experiment, run_name=folder.name).info.run_id
        id_file.write_text(self._run)
        self._client.log_batch(
            self._run, params=[mlflow.entities.Param(key, str(value)) for key, value in settings.items()]
        )

    def log(self, step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        self._client.log_batch(self._run, [Metric(name, value, now, step) for name, value in values.items()])

    def log_picture(self, step: int, file: Path) -> None:
        self._client.log_artifact(self._run, str(file), "pictures")

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self._run, "FINISHED" if finished else "KILLED")


class WandbTracker:
    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        import wandb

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
            raise UserError(f"wandb could not start: {error} Run `wandb login`, or set WANDB_MODE=offline.") from error
        # As a figure of its own, because wandb drops steps that a resumed run repeats.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def log_picture(self, step: int, file: Path) -> None:
        import wandb

        self._run.log({"step": step, f"pictures/{file.stem}": wandb.Image(str(file))})

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)


_REMOTE: dict[str, Callable[[Path, Mapping[str, Any]], Tracker]] = {
    "mlflow": MlflowTracker,
    "wandb": WandbTracker,
}


def check_installed(name: str) -> None:
    if name in _REMOTE:
        require(name, name, f"--logger {name}")


@contextmanager
def open_trackers(name: str, folder: RunFolder, start: int, settings: Mapping[str, Any]) -> Iterator[list[Tracker]]:
    """Opens metrics.jsonl and the tracker that `name` chooses. `start` counts the steps that are done."""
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
