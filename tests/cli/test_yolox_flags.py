"""Every flag of YOLOX's train, eval, demo and export_onnx tools works, is noted, or is refused with its reason."""

import shutil
from pathlib import Path
from unittest import mock

import pytest

from tests.support.commands import command, scored
from tests.support.plans import launcher, requested

RANKS = "--dist-backend gloo|--dist-url auto|-d 1|--devices 0|--num_machines 1|--machine_rank 0"
EVERY_TOOL = "-expn a|--experiment-name a|-n yolox-s|--name yolox-s|-f FILE|--exp_file FILE|-c FILE|--ckpt FILE"
DETECTING = "--conf 0.1|--nms 0.5|--tsize 320|--fp16|--legacy"
WORKING = {
    "train": f"{EVERY_TOOL}|{RANKS}|-b 8|--batch-size 8|--resume|--fp16|--cache|--cache disk|-l wandb|--logger mlflow",
    "eval": f"{EVERY_TOOL}|{DETECTING}|-b 8|--batch-size 8|--test|--speed",
    "predict image": f"{EVERY_TOOL}|{DETECTING}|--path FILE|--device cpu|--device gpu",
    "export": f"{EVERY_TOOL}|--output-name a.onnx|--output output|--decode_in_inference|-o 11|--opset 18"
    "|--batch-size 1|--dynamic",
}
NOTED = {
    "train": "-o|--occupy|--local_rank 0",
    "eval": f"{RANKS}|--local_rank 0|--seed 1|--fuse",
    "predict image": "--save_result|--fuse",
    "export": "--input images|--no-onnxsim",
}


@pytest.mark.parametrize("tool", WORKING)
def test_a_flag_works_or_gets_a_note(tool, tmp_path, monkeypatch, capsys):
    def notes(flag):
        words = ["empty.py" if word == "FILE" else word for word in f"{tool} {flag}".split()]
        assert command(*words) == 1, flag  # It passes the parser, and stops for want of its input.
        return [line for line in capsys.readouterr().err.splitlines() if "has no effect here" in line]

    monkeypatch.chdir(tmp_path)
    Path("empty.py").touch()
    for flag in WORKING[tool].split("|"):
        assert not notes(flag), flag
    for flag in NOTED[tool].split("|"):
        (note,) = notes(flag)
        assert f" {flag.split()[0]} has no effect here: " in note


def test_flags_that_have_other_names_here(tiny_teacher, tiny_data, tmp_path, capsys):
    data = shutil.copytree(tiny_data, tmp_path / "data")
    shutil.copytree(data / "train2017", data / "test2017")
    shutil.copy(data / "annotations/instances_train2017.json", data / "annotations/instances_test2017.json")
    scores = scored(tmp_path, "-c", tiny_teacher, "--data", data, "--tsize", 64, "--test", "--speed")
    assert scores["images"] == 12 and scores["latency_ms"] > 0
    assert requested(command, "train", "-n", "yolox-s", "--device", "gpu").options.device == "cuda"


def test_the_training_command_of_yolox_s_readme(monkeypatch, capsys):
    words = ("train", "-n", "yolox-s", "-b", 64, "--fp16", "-o", "--cache")
    asked = requested(command, *words)
    assert (asked.settings.batch_size, asked.options.fp16, asked.options.cache) == (64, True, "ram")
    assert capsys.readouterr().err.count("has no effect here") == 1
    monkeypatch.setattr(launcher, "launch", launch := mock.Mock())
    assert command(*words, "-d", 8) == 0 and 8 in launch.call_args.args


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("train -n yolox-s --resume -e 5", "step that the checkpoint records"),
        ("train -n yolox-s --start_epoch 5", "step that the checkpoint records"),
        ("train -n yolox-s --logger wandb wandb-project mine", "WANDB_PROJECT"),
        ("eval --trt", "TensorRT"),
        ("predict image --trt", "TensorRT"),
        ("predict a.jpg --camid 0", "Name the camera as the source"),
        ("export --input data", "always named images"),
        ("export --output-name a.onnx --output boxes", "always named output"),
        ("eval --trace", "unrecognised argument --trace"),
    ],
)
def test_a_refusal_gives_the_reason_and_no_other_flag(words, reason, capsys):
    assert command(*words.split()) in (1, 2)
    printed = capsys.readouterr().err
    assert reason in printed and "Did you mean" not in printed


def test_without_c_the_run_s_best_checkpoint_is_taken(tiny_teacher, tiny_data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("YOLOX_outputs/mine").mkdir(parents=True)
    shutil.copy(tiny_teacher, "YOLOX_outputs/mine/best_ckpt.pth")
    assert scored(tmp_path, "-expn", "mine", "--data", tiny_data, "--tsize", 64, "-d", 8, "--fuse")["images"] == 5
    printed = capsys.readouterr().err
    assert "Scoring YOLOX_outputs/mine/best_ckpt.pth" in printed and printed.count("has no effect here") == 2
