import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.builders import tiny_network
from tests.support.commands import command, command_names
from tests.support.plans import requested
from tests.support.processes import REPOSITORY
from yolox_distill.checkpoint.releases import ARCHITECTURES
from yolox_distill.cli import main
from yolox_distill.models.network import Architecture


def parsed(*words):
    return requested(command, "train", "-n", "yolox-s", *words)


def test_a_folder_called_none_stays_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("none", "null"):
        Path(name).mkdir()
    exp = parsed("--data", "none", "--unlabeled", "null").settings
    assert (exp.data_dir, exp.unlabeled_dir) == ("none", "null")


@pytest.mark.parametrize(
    ("words", "cache"),
    [
        ("--cache max_epoch 3", "ram"),
        ("--cache disk max_epoch 3", "disk"),
        ("--cache off max_epoch 3", "off"),
        ("max_epoch 3 --cache", "ram"),
        ("max_epoch 3", None),
    ],
)
def test_a_bare_cache_flag_swallows_no_override(words, cache):
    args = parsed(*words.split())
    assert (args.options.cache, args.settings.max_epoch) == (cache, 3)


def test_the_flags_that_yolox_and_its_forks_use():
    args = parsed(
        "-expn", "a", "-b", "8", "-d", "1", "--T_model_file", __file__, "--teacher_exp_file", __file__, "-c", __file__
    )
    assert (args.settings.exp_name, args.settings.batch_size) == ("a", 8)
    assert list(map(str, [*args.options.teacher, *args.options.teacher_exp, args.options.checkpoint])) == [__file__] * 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train", "-f FILE"),
        ("train -n yolox-z", "Did you mean"),
        ("train -n yolox-s --techer x", "Did you mean '--teacher'"),
        ("train -n yolox-s --teacher missing.pth", "there is no missing.pth"),
        ("train -n yolox-s --batch 8", "Did you mean '--batch-size'"),
        ("train -n yolox-s -c missing.pth", "there is no missing.pth"),
        ("eval", "with -c FILE"),
        ("eval -n yolox-s", "There is no YOLOX_outputs/yolox_s/best_ckpt.pth"),
        ("train -n yolox-s --fp16 --bf16", "exclude each other"),
        ("train -n yolox-s max_epochs 3", "Did you mean 'max_epoch'"),
        ("train -n yolox-s input_size 250", "multiples of 32"),
        ("train -n yolox-s --distill cwd", "--teacher FILE"),
        ("train -n yolox-s", "--data PATH"),
        ("train -n yolox-s --num_machines 2", "--dist-url"),
        ("compare -n yolox-s", "--teacher FILE"),
    ],
)
def test_a_mistake_gets_one_message_and_no_run_folder(words, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        main(words.split())
    output = capsys.readouterr().err
    assert stop.value.code in (1, 2)
    assert output.count("error: ") == 1
    assert message in output
    assert not list(tmp_path.glob("*/[!.]*"))


def test_help_needs_no_torch():
    script = f"""
import sys
from yolox_distill.cli import main
for command in {command_names()}:
    try:
        main([command, "--help"])
    except SystemExit as stop:
        assert stop.code == 0
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("usage:")) == (0, len(command_names())), result.stderr


@pytest.mark.parametrize(
    "words",
    [
        "check-data labels.json --json labels.json",
        "eval -c model.pth --data labels.json --json link.json",
        "eval -c model.pth --json model.pth",
        "compare -n yolox-s --teacher model.pth --data labels.json --json labels.json",
        "compare -n yolox-s --teacher model.pth --json model.pth",
    ],
)
def test_a_report_never_replaces_a_file_that_the_command_names(words, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("labels.json", "model.pth"):
        (tmp_path / name).write_text("kept")
    (tmp_path / "link.json").symlink_to("labels.json")
    assert command(*words.split()) == 1
    assert "is an input of this command" in capsys.readouterr().err
    assert {file.read_text() for file in tmp_path.iterdir()} == {"kept"}


def test_a_release_goes_by_its_name_side_by_side_and_not_by_the_current_folders(
    tiny_data, tiny_teacher, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setitem(ARCHITECTURES, "yolox-s", Architecture(0.33, 0.0625, False, 80))
    for folder in ("hub/checkpoints", "runs/student"):
        Path(folder).mkdir(parents=True)
    torch.save({"model": tiny_network(0.0625, num_classes=80).state_dict()}, "hub/checkpoints/yolox_s.pth")
    run = shutil.copy(tiny_teacher, "runs/student/best_ckpt.pth")
    class_map = {"circle": "dog", "square": "car", "star": "person", "triangle": "bus"}
    assert (
        command("side-by-side", "-c", "yolox-s", "-c", run, "--data", tiny_data, "--tsize", 64, "class_map", class_map)
        == 0
    )
    assert [line.split()[0] for line in capsys.readouterr().out.strip().splitlines()[1:3]] == ["yolox-s", "student"]


def test_a_resumed_run_may_name_weights_that_are_gone():
    args = parsed("-c", "gone.pth", "--teacher", "moved.pth", "--teacher", "hf:a/b", "--resume")
    assert (args.options.checkpoint, args.options.teacher) == (Path("gone.pth"), ["moved.pth", "hf:a/b"])
