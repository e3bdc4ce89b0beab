import json
import shutil
from pathlib import Path

import pytest
import torch

import yolox_distill as yd
import yolox_distill.commands.auto
from tests.support.builders import tiny_network
from tests.support.commands import command
from tests.support.plans import planned
from yolox_distill.checkpoint.releases import ARCHITECTURES
from yolox_distill.data.synthetic import write_sample
from yolox_distill.models.network import Architecture
from yolox_distill.training.trainer import Trainer
from yolox_distill.trials.exp_file import starter_exp
from yolox_distill.trials.search import Search

pytest.importorskip("onnxscript")

SMALL = {"width": 0.0625, "depthwise": False, "pretrained": None, "batch_size": 4, "data_num_workers": 0}
WORDS = [word for pair in SMALL.items() for word in pair]


def weights(path):
    return torch.load(path, weights_only=True)["model"]


@pytest.mark.slow
def test_auto_delivers_a_scored_file_resumes_and_can_be_repeated(tiny_data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    step, steps = Trainer.step, []

    def killed_once(trainer, *arguments):
        steps.append(trainer)
        if len(steps) == 9:  # The probe takes 6, so this ends the run's first epoch but for one step.
            raise KeyboardInterrupt
        return step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "step", killed_once)
    words = ["auto", tiny_data, "--budget", "64px", "--time", 0.3, "--json", "out.json", *WORDS, "max_epoch", 2]
    monkeypatch.setattr("yolox_distill.trials.preparing._delivery_seconds", lambda *_: -1000.0)
    monkeypatch.setattr("yolox_distill.trials.preparing.has_spare_time", lambda *_: False)
    assert command(*words) == 130
    capsys.readouterr()
    assert command(*words, "print_interval", 5) == 0
    shown = capsys.readouterr()
    assert len(steps) == 9 + 6 and len((shown.out + shown.err).splitlines()) <= 40

    result, folder = json.loads(Path("out.json").read_text()), tmp_path / "YOLOX_outputs/shapes_auto"
    assert (result["file"], result["input_size"]) == (str(folder / "model.onnx"), [64, 64])
    assert result["ap"] == result["baseline_ap"] and result["latency_ms"] > 0
    # The data has no test split, so two of its five val images are kept back.
    assert (result["split"], result["images"]) == ("half of val", 2)
    assert "3 to choose by, and 2 kept back" in shown.err and "chose nothing" in (folder / "report.html").read_text()
    assert yd.Detector.load(result["file"]).size == (64, 64)

    assert command("train", "-f", folder / "winner.py") == 0
    again, chosen = weights("YOLOX_outputs/winner/best_ckpt.pth"), weights(result["checkpoint"])
    assert all(torch.equal(again[name], chosen[name]) for name in chosen)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("has_time", "titles", "most_loss"),
    # A network near zero is no teacher.
    [(True, ["plain fine-tuning", "ReLU", "ReLU, not distilled"], 0.1), (False, ["plain fine-tuning"], 0.25)],
)
def test_rknn_gets_relu_only_with_the_time_to_learn_it(tiny_data, tmp_path, monkeypatch, has_time, titles, most_loss):
    export = yolox_distill.commands.auto.export

    def watched(checkpoint, file, config, form, judged_on):
        assert len(judged_on) == 3  # The two that are kept back choose nothing.
        assert config.int8_max_loss == most_loss
        return export(checkpoint, file, config, form, judged_on=judged_on)

    monkeypatch.setattr("yolox_distill.commands.auto.export", watched)
    monkeypatch.setattr("yolox_distill.trials.preparing.has_spare_time", lambda *_: False)
    monkeypatch.setattr("yolox_distill.trials.preparing.has_time_for_relu", lambda *_: has_time)
    found = yd.auto(tiny_data, target="rknn", input_size=64, max_epoch=1, output_dir=tmp_path, **SMALL)
    assert [run.title for run in found.runs] == titles
    assert (found.precision, found.latency_ms) == ("simulated int8", None)
    assert (" AP in float" if has_time else "In float, it has ") in found.report()
    operators = {node.op_type for node in pytest.importorskip("onnx").load(found.file).graph.node}
    assert "Conv" in operators
    assert ("Mul" in operators) == ("It has SiLU" in found.report()) == (not has_time)  # a sigmoid and a product


@pytest.mark.slow
def test_every_kind_of_challenger_trains_and_corrected_labels_start_anew(tiny_data, tmp_path, monkeypatch):
    class Trained(BaseException):
        pass

    def deliver(outcomes, *_):
        raise Trained({one.candidate.name: one for one in outcomes})

    def searched():
        with pytest.raises(Trained) as end:
            yd.auto(data, budget="0.02gflops", max_epoch=1, batch_size=12, data_num_workers=0, output_dir=tmp_path)
        return end.value.args[0]

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    for name in ("nano", "tiny", "s"):
        monkeypatch.setitem(ARCHITECTURES, f"yolox-{name}", Architecture(0.33, 0.125, False, 80))
        weights = {"model": tiny_network(0.125, num_classes=80).state_dict()}
        torch.save(weights, tmp_path / f"hub/checkpoints/yolox_{name}.pth")
    sizes = {0.03125: (96, 96), 0.0625: (64, 64)}
    monkeypatch.setattr("yolox_distill.trials.preparing._largest", lambda config, *_: sizes.get(config.width))
    starter = starter_exp()
    starter.width, starter.depthwise = 0.0625, False
    monkeypatch.setattr("yolox_distill.api.starter_exp", lambda: starter)
    monkeypatch.setattr("yolox_distill.commands.auto._deliver", deliver)
    # The networks are random, so the later of two is taken for the better teacher.
    monkeypatch.setattr("yolox_distill.inputs.teacher_check.NEAR_ZERO_AP", -1)
    monkeypatch.setattr(Search, "_best_teacher", lambda _, outcomes: (1.0, outcomes[1].checkpoint))
    data = shutil.copytree(tiny_data, tmp_path / "data")
    runs = searched()
    assert list(runs) == ["plain", "teacher", "distilled", "pruned"]
    assert runs["pruned"].methods and runs["pruned"].config.input_size == (96, 96)
    assert "pruned from" in (runs["pruned"].checkpoint.parent / "train_log.txt").read_text()

    document = json.loads((labels := data / "annotations/instances_val2017.json").read_text())
    document["annotations"][0]["bbox"][0] += 1
    labels.write_text(json.dumps(document))
    monkeypatch.setattr("yolox_distill.trials.preparing.has_spare_time", lambda *_: False)
    assert searched()["plain"].checkpoint.parents[1].name == "data_auto-2"


def test_the_images_that_are_kept_back_never_validate(tiny_exp, tiny_data, tmp_path):
    whole = list(planned(tiny_exp).val.paths)
    assert list(planned(tiny_exp, "split_val", True).val.paths) == whole[::2]
    data = shutil.copytree(tiny_data, tmp_path / "data")
    write_sample(tmp_path / "more", train_images=1, val_images=9, side=64)
    shutil.copytree(tmp_path / "more/val2017", data / "test2017")
    shutil.copy(tmp_path / "more/annotations/instances_val2017.json", data / "annotations/instances_test2017.json")
    assert len(planned(tiny_exp, "data_dir", data).val) == len(whole)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--budget", "fast"], "--budget is a number above 0"),
        (["--time", 0], "--time is a number of minutes"),
        (["--budget", 15, "--target", "rknn"], "cannot be timed here"),
        (["--budget", "32px"], "Raise --budget"),
        (["--budget", "64px", "input_size", 64], "--budget chooses the input's size"),
        (["--target", "rknn", "act", "lrelu"], "between SiLU and ReLU"),
        (["test_size", 64], "auto decides test_size"),
        (["distill", "cwd"], "Pass --teacher"),
        (["--teacher", "coco.pth", "input_size", 64], "lacks the data's classes"),
    ],
)
def test_a_mistake_is_refused_before_any_run(words, message, tiny_data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if "--teacher" in words:
        torch.save({"model": tiny_network(0.0625, num_classes=80).state_dict()}, "coco.pth")
    assert command("auto", tiny_data, *words, *WORDS) != 0
    assert message in capsys.readouterr().err and not list(tmp_path.glob("YOLOX_outputs/*_auto"))


def test_the_python_call_takes_the_flags_as_keywords(tiny_data, tmp_path):
    with pytest.raises(yd.UserError, match="not within 32 px"):
        yd.auto(tiny_data, budget="32px", time=1, output_dir=tmp_path, **SMALL)
    with pytest.raises(yd.UserError, match="cannot be timed here"):
        yd.auto(tiny_data, budget=15, target="hailo")
