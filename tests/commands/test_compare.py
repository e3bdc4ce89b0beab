import json
import shutil

import pytest
import torch

import yolox_distill as yd
from tests.support import light
from tests.support.builders import tiny_network
from tests.support.commands import command, exp_file
from tests.support.plans import ModelScores
from yolox_distill.exp import get_exp
from yolox_distill.training.loop import TrainingLoop
from yolox_distill.training.trainer import Trainer


@pytest.mark.slow
def test_compare_trains_each_run_once_and_reports_them(tiny_overrides, tiny_teacher, tmp_path, monkeypatch, capsys):
    step, steps = Trainer.step, []
    monkeypatch.setattr(Trainer, "step", lambda trainer, *args: steps.append(trainer) or step(trainer, *args))

    def compare(*more):
        arguments = ["compare", "-f", light.__file__, "--teacher", tiny_teacher, "--json", tmp_path / "out.json"]
        assert command(*arguments, *tiny_overrides, "max_epoch", "1", *more) == 0
        return json.loads((tmp_path / "out.json").read_text())

    first = compare("--seeds", "1", "--distill", "cwd")
    assert len(steps) == 2 * 3
    assert "cannot be told from noise" in capsys.readouterr().out
    second = compare("--seeds", "2", "--distill", "cwd", "--split", "val")
    assert len(steps) == 4 * 3
    assert (second["baseline_ap"][:1], second["distilled_ap"]["cwd"][:1]) == (
        first["baseline_ap"],
        first["distilled_ap"]["cwd"],
    )
    assert second["parameters"]["teacher"] > second["parameters"]["baseline"] == second["parameters"]["cwd"]
    assert 0 <= second["teacher_ap"] < 0.05
    assert (tmp_path / "runs/run_compare/curves.png").read_bytes().startswith(b"\x89PNG")
    compare("--seeds", "1", "--distill", "cwd", "distill_ramp", "0.5")
    assert len(steps) == 5 * 3


def test_the_figures_by_hand():
    def one(*aps):
        return ModelScores(aps, 1000, 1.0)

    recipes = {"good": one(0.39, 0.42, 0.45), "noisy": one(0.29, 0.38, 0.35), "bad": one(0.21, 0.22, 0.23)}
    comparison = yd.Comparison("val", [0, 1, 2], one(0.52), one(0.30, 0.32, 0.34), recipes)
    assert comparison.gain("good").mean == pytest.approx(0.10)
    assert comparison.gain("good").margin == pytest.approx(4.303 * 0.01 / 3**0.5)
    assert comparison.lead_recovered("good") == pytest.approx(0.5)
    report = comparison.report()
    assert all(part in report for part in ("42.00 ± 3.00", "+10.00 ± 1.00", "50%", "good: distillation helped"))
    assert all(part in report for part in ("noisy: +2.00 AP is within the noise", "bad: distillation hurt"))
    assert yd.Comparison("val", [0], one(0.5), one(0.1), {"once": one(0.3)}).gain("once").within_noise


@pytest.mark.slow
def test_the_baseline_starts_trained_but_never_from_the_teacher(tiny_exp, tiny_teacher, tmp_path):
    torch.save(tiny_network(0.09375, num_classes=80).state_dict(), coco := tmp_path / "coco.pth")
    tiny_exp.merge(["pretrained", str(coco), "max_epoch", "1", "batch_size", "12"])
    comparison = yd.compare(tiny_exp, teacher=tiny_teacher, checkpoint=tiny_teacher, seeds=1)
    report, figures = comparison.report(), comparison.as_json()
    assert f"student alone, pruned from {coco}" in report
    assert f"distilled, pruned from {tiny_teacher}" in report
    assert len(figures["seconds"]["baseline"]) == 1 and list(figures["distilled_ap"]) == ["objectness,cwd,backbone,lad"]


def test_a_run_is_named_anew_when_anything_that_it_reads_has_changed(
    tiny_overrides, tiny_data, light_teacher, tmp_path, monkeypatch
):
    data = shutil.copytree(tiny_data, tmp_path / "data")
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/layers.py").write_text("from . import constants\n")
    (tmp_path / "parts/constants.py").write_text("DECAY = 1\n")
    body = "def get_optimizer(self, size):\n    from parts import layers\n    return super().get_optimizer(size)"
    file = exp_file(tmp_path / "exp.py", body, "from tests.support.light import Exp as Base\n")

    class Begun(BaseException):
        pass

    def begin(loop, *_):
        raise Begun(loop.folder.path.name)

    def name(*overrides):
        exp = get_exp(file)
        exp.merge([*tiny_overrides, "data_dir", str(data), *overrides])
        with pytest.raises(Begun) as begun:
            yd.compare(exp, **light_teacher, recipes="objectness", allow_changes=True)
        return str(begun.value)

    def relabel(split, change):
        document = json.loads((labels := data / f"annotations/instances_{split}2017.json").read_text())
        change(document["annotations"])
        labels.write_text(json.dumps(document))

    monkeypatch.setattr(TrainingLoop, "run", begin)
    names = [name()]
    assert name("print_interval", "7", "data_dir", str(tiny_data)) == names[0]
    (tmp_path / "parts/constants.py").write_text("DECAY = 22\n")
    names.append(name())
    shutil.copy(*sorted((data / "val2017").iterdir())[:2])
    names.append(name())
    relabel("train", list.pop)
    names.append(name())
    relabel("val", lambda boxes: boxes[0].update(difficult=1))
    names += [name(), name("max_epoch", "3")]
    assert len(set(names)) == 6


@pytest.mark.slow
def test_no_spelling_of_the_teacher_is_pruned_for_the_baseline(tiny_exp, tiny_teacher, tmp_path):
    tiny_exp.pretrained = str(shutil.copy(tiny_teacher, tmp_path / "one.pth"))
    start = shutil.copy(tiny_teacher, tmp_path / "other.pth")
    comparison = yd.compare(tiny_exp, teacher=tiny_teacher, checkpoint=start, seeds=1, max_epoch=1, batch_size=12)
    assert sorted(comparison.as_json()["start"].values()) == ["from scratch", f"pruned from {start}"]


@pytest.mark.slow
@pytest.mark.full_size
def test_the_teachers_weights_are_tried_and_the_file_is_timed(light_exp, light_teacher, tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")
    monkeypatch.setattr("yolox_distill.trials.runs.NEAR_ZERO_AP", 0)
    light_exp.pretrained = str(yd.train(light_exp, max_epoch=1).best_checkpoint)
    comparison = yd.compare(light_exp, **light_teacher, seeds=1, max_epoch=1)
    figures = comparison.as_json()
    assert figures["start"]["from_teacher"] == f"from {light_teacher['teacher']}"
    assert len(figures["from_teacher_ap"]) == 1
    assert "the exported file's" in figures["timing"] and "onnxruntime" in comparison.page.read_text()


def test_what_to_ship_is_chosen_on_val():
    def one(name, test, val):
        return ModelScores(test, 1000, 1.0, checkpoints=[f"{name}0", f"{name}1"], val_aps=val)

    alone, distilled = one("alone", [0.5, 0.5], [0.1, 0.45]), one("distilled", [0.2, 0.1], [0.3, 0.4])
    comparison = yd.Comparison("test", [0, 1], ModelScores([], 1, 1.0), alone, {"cwd": distilled})
    assert "Ship distilled1," in comparison.report() and comparison.as_json()["ship"] == "distilled1"
