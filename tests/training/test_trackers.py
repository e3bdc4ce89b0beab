"""The real libraries, in their local and offline modes."""

import sys

import pytest
from PIL import Image

from yolox_distill.assembly.options import TrainOptions
from yolox_distill.errors import UserError
from yolox_distill.training.trackers import JsonLinesTracker, MlflowTracker, WandbTracker
from yolox_distill.workflows.train import train


def test_json_lines_past_the_resumed_step_are_dropped_with_any_half_line(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text('{"step": 1}\n{"step": 2}\n{"step": 3}\n{"ste')
    tracker = JsonLinesTracker(path, start=2)
    tracker.log(3, {"lr": 1})
    tracker.close(finished=True)
    assert path.read_text() == '{"step": 1}\n{"step": 2}\n{"step": 3, "lr": 1}\n'


@pytest.mark.slow
def test_mlflow_gets_one_run_across_a_resume(tiny_exp, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    mlflow = pytest.importorskip("mlflow")
    for epochs in (1, 2):
        tiny_exp.max_epoch = epochs
        train(tiny_exp, TrainOptions(tracker="mlflow", resume=epochs == 2))
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("yolox_distill").experiment_id])
    assert (run.info.status, run.data.params["width"]) == ("FINISHED", "0.0625")
    assert [point.step for point in client.get_metric_history(run.info.run_id, "val/AP")] == [3, 6]

    Image.new("RGB", (8, 8)).save(tmp_path / "validation.jpg")
    MlflowTracker(tmp_path / "runs/run", {}).log_picture(6, tmp_path / "validation.jpg")
    assert len(list(tmp_path.glob(f"runs/mlruns/{run.info.run_id}/artifacts/pictures/validation.jpg"))) == 1


@pytest.mark.slow
def test_wandb_records_offline(tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    wandb = pytest.importorskip("wandb")
    tracker = WandbTracker(tmp_path, {"depth": 0.33})
    tracker.log(7, {"loss/total": 1.625})
    Image.new("RGB", (8, 8)).save(tmp_path / "validation.jpg")
    tracker.log_picture(7, tmp_path / "validation.jpg")
    tracker.close(finished=True)
    wandb.teardown()
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert (tmp_path / "wandb_run_id.txt").read_text() in record.name
    assert all(part in record.read_bytes() for part in (b"loss/total", b"1.625", b"depth"))
    assert len(list(record.parent.glob("files/media/images/pictures/validation*.jpg"))) == 1


def test_a_missing_extra_is_named_before_any_work(tiny_exp, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"--logger wandb needs wandb.*yolox_distill\[wandb\]"):
        train(tiny_exp, TrainOptions(tracker="wandb"))
