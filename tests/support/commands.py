"""Running commands in this process, and writing Exp files."""

import argparse
import json
import textwrap
from unittest import mock

import pytest

from tests.support.scene import SCENE, TRAIN, VAL, draw_all, voc_text, write
from yolox_distill.cli import main
from yolox_distill.precision import Precision

CPU = Precision.choose("cpu")


def command(*words):
    """The exit status."""
    with pytest.raises(SystemExit) as stop:
        main([str(word) for word in words])
    return stop.value.code


def scored(folder, *words):
    """The JSON of `eval`."""
    assert command("eval", "--device", "cpu", "--json", folder / "scores.json", *words) == 0
    return json.loads((folder / "scores.json").read_text())


def parser_of(*name):
    """The parser whose help the command prints, or without a name the program's own."""
    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help:
        assert command(*name, "--help") == 0
    return print_help.call_args.args[0]


def command_names():
    return next(list(action.choices) for action in parser_of()._actions if action.choices)


def flags():
    """The flags of each command, with those that its help hides."""
    return {name: set(parser_of(name)._option_string_actions) for name in command_names()}


def exp_file(path, body, head=""):
    """`body` starts on line 3, or lower by the lines of `head`."""
    text = f"from yolox.exp import Exp as Base\n{head}class Exp(Base):\n"
    return write(path, text + textwrap.indent(textwrap.dedent(body).strip("\n"), "    ") + "\n")


def write_devkit(folder, lists=("train", "val")):
    project = folder / "VOCdevkit" / "VOC2007"
    draw_all(project / "JPEGImages", SCENE)
    for picture in SCENE:
        write(project / "Annotations" / f"{picture.stem}.xml", voc_text(picture))
    for name, pictures in zip(lists, (TRAIN, VAL), strict=True):
        write(project / "ImageSets" / "Main" / f"{name}.txt", "\n".join(picture.stem for picture in pictures))
    return project.parent
