"""The real libraries, in their local and offline modes."""

import errno
import sys
import threading
import time
from unittest.mock import MagicMock

import pytest
from PIL import Image
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import RecordWriter, SummaryWriter

import yolox_distill as yd
from yolox_distill.errors import UserError
from yolox_distill.training.folder import RunFolder
from yolox_distill.training.trackers import (
    JsonLinesTracker,
    MlflowTracker,
    TensorBoardTracker,
    WandbTracker,
    open_trackers,
    read_metrics,
)


def test_json_lines_past_the_resumed_step_are_dropped_with_any_half_line(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text('{"step": 1}\n{"step": 2}\n{"step": 3}\n{"ste')
    tracker = JsonLinesTracker(path, start=2)
    tracker.log(3, {"lr": 1})
    tracker.close(finished=True)
    assert path.read_text() == '{"step": 1}\n{"step": 2}\n{"step": 3, "lr": 1}\n'


@pytest.mark.parametrize("line", [b"", b"  \r", b'{"ste', b"\0\0\xff", b"[1]", b'{"note": "mine"}'])
def test_a_blank_or_broken_line_loses_no_other(line, tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(b'\xef\xbb\xbf{"step": 1}\r\n' + line + b'\n{"step": 2}')
    assert read_metrics(path) == [{"step": 1}, {"step": 2}]
    tracker = JsonLinesTracker(path, start=2)
    tracker.log(3, {})
    tracker.close(finished=True)
    assert path.read_text() == '{"step": 1}\n{"step": 2}\n{"step": 3}\n'


def shown_by_tensorboard(folder, tag):
    """The steps and values in TensorBoard's current loader, with which its older one must agree."""
    events = plugin_event_accumulator.EventAccumulator(str(folder)).Reload().Tensors(tag)
    points = [(event.step, event.tensor_proto.float_val[0]) for event in events]
    assert [(point.step, point.value) for point in EventAccumulator(str(folder)).Reload().Scalars(tag)] == points
    return points


@pytest.mark.parametrize(
    ("sessions", "expected"),
    [
        ([(0, {1: 0.5, 2: 0.25, 3: 9, 4: 9}), (2, {3: 0.125})], [(1, 0.5), (2, 0.25), (3, 0.125)]),
        ([(0, {0: 9, 1: 9}), (0, {0: 1, 1: 0.5})], [(0, 1), (1, 0.5)]),
        ([(0, {1: 1, 2: 9}), (1, {2: 2, 3: 9}), (2, {3: 3})], [(1, 1), (2, 2), (3, 3)]),
    ],
)
def test_tensorboard_shows_a_repeated_step_once(sessions, expected, tmp_path):
    for start, values in sessions:
        tracker = TensorBoardTracker(tmp_path, start)
        for step, value in values.items():
            tracker.log(step, {"loss": value, "epoch": 1})
            tracker.log(step, {"val/AP": 0.5, "epoch": 1})
        tracker.close(finished=True)
    assert shown_by_tensorboard(tmp_path, "loss") == expected
    assert shown_by_tensorboard(tmp_path, "epoch") == [(step, 1) for step, _ in expected]


def test_tensorboard_drops_repeated_steps_of_a_file_without_a_start_event(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for step in (1, 2):
            writer.add_scalar("loss", 9, step)
    next(tmp_path.iterdir()).rename(tmp_path / "events.out.tfevents.1")
    tracker = TensorBoardTracker(tmp_path, 1)
    tracker.log(2, {"loss": 0.5})
    tracker.close(finished=True)
    assert shown_by_tensorboard(tmp_path, "loss") == [(1, 9), (2, 0.5)]


def test_a_full_disk_under_tensorboard_is_one_warning_and_it_is_tried_again(tmp_path, monkeypatch, logged):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def log(step):
        for tracker in trackers:
            tracker.log(step, {"loss": 1.0})

    threads, later = set(threading.enumerate()), time.monotonic() + 601
    with open_trackers("tensorboard", RunFolder(tmp_path), 0, {}) as trackers:
        assert set(threading.enumerate()) <= threads
        with monkeypatch.context() as patch:
            patch.setattr(RecordWriter, "write", full)
            log(1)
            log(2)
        monkeypatch.setattr(time, "monotonic", lambda: later)
        log(3)
    assert ["No space left" in line for line in logged] == [True]
    assert [record["step"] for record in read_metrics(tmp_path / "metrics.jsonl")] == [1, 2, 3]
    assert [point.step for point in EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")] == [3]


@pytest.mark.parametrize("method", ["__init__", "log", "close"])
def test_no_failure_of_a_tracker_ends_the_run(method, light_exp, monkeypatch, logged):
    def fail(*_):
        raise RuntimeError("the server is down")

    close = TensorBoardTracker.close
    monkeypatch.setattr(TensorBoardTracker, method, (lambda *both: fail(close(*both))) if method == "close" else fail)
    light_exp.merge(["max_epoch", "1", "batch_size", "12"])
    result = yd.train(light_exp)
    assert "val/AP" in read_metrics(result.folder / "metrics.jsonl")[-1]
    assert sum("the server is down" in line for line in logged) == 1


@pytest.mark.slow
def test_mlflow_gets_one_run_across_a_resume(light_exp, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    mlflow = pytest.importorskip("mlflow")
    for epochs in (1, 2):
        light_exp.merge(["max_epoch", str(epochs)])
        yd.train(light_exp, tracker="mlflow", resume=epochs == 2)
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("yolox_distill").experiment_id])
    assert (run.info.status, run.data.params["width"]) == ("FINISHED", "0.0625")
    assert [point.step for point in client.get_metric_history(run.info.run_id, "val/AP")] == [3, 6]

    # As after two kills, each past the last checkpoint.
    for steps in ((7, 8), (7,), (7, 8, 9)):
        tracker = MlflowTracker(tmp_path / "runs/run", {})
        for step in steps:
            tracker.log(step, {"lr": 0.5, "epoch": 3})
    tracker.log(8, {"val/AP": 0.5, "epoch": 3})
    steps = {name: [one.step for one in client.get_metric_history(run.info.run_id, name)] for name in run.data.metrics}
    assert steps["lr"] == steps["epoch"] == [2, 3, 4, 6, 7, 8, 9] and steps["val/AP"] == [3, 6, 8]

    Image.new("RGB", (8, 8)).save(tmp_path / "validation.jpg")
    MlflowTracker(tmp_path / "runs/run", {}).log_picture(6, tmp_path / "validation.jpg")
    assert len(list(tmp_path.glob(f"runs/mlruns/{run.info.run_id}/artifacts/pictures/validation.jpg"))) == 1

    (folder := tmp_path / "runs/names").mkdir()
    tracker = MlflowTracker(folder, {"class_names": [f"product_number_{n:04}" for n in range(400)]})
    tracker.log(1, {"loss/l2@p3": 1, "loss/l2#p3": 2, "loss/../特征//": 3, "x" * 300: 4})
    recorded = client.get_run((folder / "mlflow_run_id.txt").read_text()).data
    assert recorded.metrics == {"loss/l2_p3": 1, "loss/l2_p3_": 2, "loss/_/特征/_/_": 3, "x" * 240: 4}
    assert recorded.params["class_names"].startswith("['product_number_0000'")


@pytest.mark.slow
def test_wandb_records_offline(tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    wandb = pytest.importorskip("wandb")
    tracker = WandbTracker(tmp_path, {"depth": 0.33}, upload_pictures=True)
    tracker.log(7, {"loss/total": 1.625})
    Image.new("RGB", (8, 8)).save(tmp_path / "validation.jpg")
    tracker.log_picture(7, tmp_path / "validation.jpg")
    tracker.close(finished=True)
    wandb.teardown()
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert (tmp_path / "wandb_run_id.txt").read_text() in record.name
    assert all(part in record.read_bytes() for part in (b"loss/total", b"1.625", b"depth"))
    assert len(list(record.parent.glob("files/media/images/pictures/validation*.jpg"))) == 1


@pytest.fixture
def libraries(monkeypatch):
    """One stand-in for both MLflow and wandb, which records its calls and sends nothing."""
    library = MagicMock()
    library.MlflowClient().create_run().info.run_id = "1"
    for name in ("mlflow", "mlflow.entities", "wandb"):
        monkeypatch.setitem(sys.modules, name, library)
    return library


@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.parametrize(("name", "store"), [("mlflow", "mlflow-artifacts:/1"), ("mlflow", "s3://a/1"), ("wandb", "")])
def test_pictures_leave_the_machine_only_when_asked_for(name, store, asked, libraries, tmp_path):
    libraries.MlflowClient().get_run().info.artifact_uri = store
    with open_trackers(name, RunFolder(tmp_path), 0, {}, asked) as (_, tracker):
        tracker.log(1, {"loss": 1.0})
        tracker.log_picture(1, tmp_path / "validation.jpg")
    calls = str(libraries.mock_calls)
    assert "loss" in calls and ("validation.jpg" in calls) == asked


def test_upload_pictures_reaches_the_tracker(libraries, light_exp):
    light_exp.merge(["max_epoch", "1", "batch_size", "12"])
    yd.train(light_exp, tracker="wandb", upload_pictures=True)
    assert libraries.Image.call_count == 2
    with pytest.raises(UserError, match="is for --logger mlflow or wandb"):
        yd.train(light_exp, upload_pictures=True)


def test_wandb_gets_a_repeated_step_once(libraries, tmp_path):
    for steps in ((1, 2), (2, 3)):
        tracker = WandbTracker(tmp_path, {})
        for step in steps:
            tracker.log(step, {"loss": 1})
    assert [call.args[0]["step"] for call in libraries.init().log.mock_calls] == [1, 2, 3]


def test_a_missing_extra_is_named_before_any_work(tiny_exp, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"--logger wandb needs wandb.*yolox_distill\[wandb\]"):
        yd.train(tiny_exp, tracker="wandb")
