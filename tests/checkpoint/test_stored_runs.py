"""Runs that earlier commits began go on as they would have there. fixtures/stored_runs/write.py made them."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

import yolox_distill as yd
from tests.support.commands import command
from tests.support.photos import numbers, yolo_split
from tests.support.plans import built, planned
from tests.support.runs import evaluated, stop_after, watched_scoring
from yolox_distill.exp import get_exp
from yolox_distill.training.trainer import Trainer

ARCHIVES = Path(__file__).parents[1] / "fixtures/stored_runs"
# Another CPU rounds otherwise, which can change the anchor that a box is assigned. Between AVX2 and AVX-512, the
# released code's own values of these terms in raw_maps differ by 14 %, and the distance that its weights move by 23 %.
BY_ASSIGNMENT = ("loss/iou", "loss/obj", "loss/cls", "loss/l1")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Unpacks a commit's archive into the working folder, and returns the record of one of its commands."""

    def unpack(commit, name):
        with tarfile.open(ARCHIVES / f"{commit}.tar.xz") as archive:
            archive.extractall(filter="data")
        return json.loads(Path("commands.json").read_text())[name]

    monkeypatch.chdir(tmp_path)
    return unpack


@pytest.fixture
def sizes(monkeypatch):
    """The size of each step's batch."""
    step, seen = Trainer.step, []

    def watching(trainer, batch, plan):
        seen.append(list(batch.images.shape[1:3]))
        return step(trainer, batch, plan)

    monkeypatch.setattr(Trainer, "step", watching)
    return seen


def parameters(checkpoint):
    return torch.cat([tensor.flatten() for tensor in checkpoint["training"]["trainer"]["parameters"].values()])


def steps_in(metrics):
    """The learning rate and the terms of the loss, by step."""
    return {
        line["step"]: {key: value for key, value in line.items() if key == "lr" or key.startswith("loss/")}
        for line in metrics
        if "lr" in line
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("commit", "name"),
    [
        ("574a82a", "fine_tuned"),
        *(("334c255", name) for name in ("pruned", "fine_tuned", "int8", "raw_maps", "untaught")),
    ],
)
def test_a_stopped_run_ends_as_the_unbroken_one_did(commit, name, project, sizes, capsys):
    stored, folder = project(commit, name), Path("runs", name)
    before = torch.load(folder / "latest_ckpt.pth")
    assert yd.Detector.load(folder / "latest_ckpt.pth").classes[-2:] == ("blue", "green")
    assert command(*stored["words"], "--resume") == 0
    assert "goes on with changes" not in capsys.readouterr().err

    after = torch.load(folder / "latest_ckpt.pth")
    assert (sizes, after["test_size"]) == (stored["sizes"][stored["stopped_after"] :], stored["test_size"])
    found = steps_in(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    expected = steps_in(stored["metrics"])
    assert found.keys() == expected.keys()
    loose, (least, most) = (BY_ASSIGNMENT, (1 / 1.5, 1.5)) if name == "raw_maps" else ((), (0.9, 1.1))
    for step, figures in expected.items():
        assert found[step].keys() == figures.keys() and found[step]["lr"] == pytest.approx(figures["lr"])
        for key, figure in figures.items():
            assert found[step][key] == pytest.approx(figure, rel=0.3 if key in loose else 0.1, abs=0.02), key
    assert least < float((parameters(after) - parameters(before)).norm()) / stored["moved"] < most


def test_a_resumed_run_keeps_its_start_and_its_methods(project):
    project("334c255", "pruned")

    def exp(name, *overrides):
        (opened := get_exp("exp.py")).merge(["data_dir", "shapes", "exp_name", name, *overrides])
        return opened

    plan = planned(exp("pruned", "optimizer_name", "adamw"), teacher="teacher.pth", resume=True)
    assert (plan.start.kind, plan.start.name) == ("pruned", "teacher.pth")
    assert plan.methods == {"objectness": 1, "cwd": 2, "backbone": 4, "lad": 1}

    model = built(exp("raw_maps", "distill", "fgd"), teacher="student.pth", resume=True).model
    assert model.losses["fgd"].is_as_published and model.share_keeper is None

    # That commit left a teacher unused for lacking a class without boxes. A new run uses it.
    untaught = exp("untaught", "class_names", "none,blue,green")
    weights = {"teacher": "student.pth", "checkpoint": Path("coco.pth")}
    assert not planned(untaught, **weights, resume=True).methods
    assert list(planned(untaught, **weights).methods) == ["objectness", "cwd"]


@pytest.mark.slow
def test_a_run_keeps_its_split_and_is_scored_without_its_copies(project, logged):
    project("334c255", "fine_tuned")
    data, latest = Path("with_copy"), Path("runs/fine_tuned/latest_ckpt.pth")
    old, exp = shutil.copy(latest, "old.pth"), get_exp("exp.py")
    exp.merge(["data_dir", str(data), "exp_name", "fine_tuned", "optimizer_name", "adamw", "max_epoch", "2"])
    stop_after(1, exp, resume=True)
    run = built(exp, resume=True)
    held, kept = numbers(run.val), numbers(run.loader.batches.sources[0].annotations)
    assert (len(held), held | kept, held & kept) == (3, set(range(40, 54)), set())
    assert any("has learnt 1 of its 3 validation images" in line for line in logged)

    def contents(number):
        return (data / f"train/images/{number}.jpg").read_bytes()

    def scored(checkpoint):
        return numbers(evaluated(checkpoint, data=data).truth)

    unseen = {number for number in held if contents(number) not in map(contents, kept)}
    assert len(unseen) == 2 and scored(old) == scored(latest) == unseen
    assert numbers(planned(exp, teacher=old).val) == unseen
    (data / "train/labels/40.txt").write_text("0 0.5 0.5 0.3 0.3\n")  # It is then no longer just that run's dataset.
    assert scored(old) <= held
    yolo_split(data, "test", [60])
    assert numbers(planned(exp, teacher=old).val) <= held


@pytest.mark.slow
def test_a_finished_comparison_is_reported_without_training(project, sizes):
    stored = project("334c255", "finished")
    folders = set(Path("runs/finished_compare").glob("*_seed*"))
    assert command(*stored["words"], "--json", "report.json") == 0
    assert not sizes and set(Path("runs/finished_compare").glob("*_seed*")) == folders
    report = json.loads(Path("report.json").read_text())
    for key in ("split", "seeds", "methods", "start", "parameters"):
        assert report[key] == stored["report"][key]
    assert report["baseline_ap"] == pytest.approx(stored["report"]["baseline_ap"], abs=0.01)


@pytest.mark.slow
def test_a_stopped_comparison_goes_on_with_the_share_that_it_held_out(project, sizes):
    stored = project("334c255", "begun")
    with watched_scoring() as passes:
        assert command(*stored["words"]) == 0
    assert len(sizes) == 2 * 3 - 1 and len(list(Path("runs/begun_compare").glob("*/best_ckpt.pth"))) == 2
    runs = [torch.load(file)["run"] for file in Path("runs/begun_compare").glob("*/best_ckpt.pth")]
    assert runs[0]["val_data"] == runs[1]["val_data"] and len(passes[-1].truth) == 3
