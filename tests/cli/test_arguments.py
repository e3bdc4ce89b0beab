import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import command
from tests.support.processes import REPOSITORY
from yolox_distill.cli import main
from yolox_distill.cli.arguments import exp_from
from yolox_distill.cli.entry import COMMANDS, command_parser
from yolox_distill.commands.side_by_side import titled


def parsed(*words):
    return command_parser("train").parse_command(words)


def test_a_folder_called_none_stays_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("none", "null"):
        Path(name).mkdir()
    exp = exp_from(parsed("-n", "yolox-s", "--data", "none", "--unlabeled", "null"), required=True)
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
    args = parsed("-n", "yolox-s", *words.split())
    assert (args.cache, args.overrides) == (cache, ["max_epoch", "3"])


def test_the_flags_that_yolox_and_its_forks_use():
    args = parsed(
        "-expn", "a", "-b", "8", "-d", "1", "--T_model_file", __file__, "--teacher_exp_file", __file__, "-c", __file__
    )
    assert (args.exp_name, args.batch_size, args.devices) == ("a", 8, 1)
    assert {args.teacher[0].name, args.teacher_exp[0].name, args.checkpoint.name} == {"test_arguments.py"}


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
for command in {list(COMMANDS)}:
    try:
        main([command, "--help"])
    except SystemExit as stop:
        assert stop.code == 0
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("usage:")) == (0, len(COMMANDS)), result.stderr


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


def test_a_release_goes_by_its_name_side_by_side_and_not_by_the_current_folders():
    release, run = Path("yolox-s"), Path("runs/student/best_ckpt.pth")
    assert titled([release, run]) == {"yolox-s": release, "student": run}


def test_a_resumed_run_may_name_weights_that_are_gone():
    args = parsed("-n", "yolox-s", "-c", "gone.pth", "--teacher", "moved.pth", "--teacher", "hf:a/b", "--resume")
    assert (args.checkpoint, args.teacher) == (Path("gone.pth"), [Path("moved.pth"), "hf:a/b"])
