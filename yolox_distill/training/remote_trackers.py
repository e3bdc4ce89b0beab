"""MLflow and Weights & Biases. Both are extras, and take their server and mode from their own variables."""

import os
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from yolox_distill.errors import UserError

_PROJECT = "yolox_distill"


class MlflowTracker:
    """Without MLFLOW_TRACKING_URI, it writes to mlflow.db and mlruns/ beside the run folder."""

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
