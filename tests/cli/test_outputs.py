"""Reports and pictures replace only files with their command's mark, and are written whole."""

import errno
import io
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

import yolox_distill as yd
from tests.support.commands import command
from tests.test_atomic import disk_full_after
from yolox_distill.data.dataset import Dataset

# With the keys of each command's report, which another program may use too.
REPORTS = {
    "eval": {"AP": 0.5, "AP50": 0.7, "per_class": {}, "images": 5},
    "compare": {"split": "val", "baseline_ap": [0.1], "distilled_ap": {"cwd": [0.2]}, "gain": {"cwd": 0.1}},
    "check-data": {"format": "coco", "root": "data", "classes": ["a"], "splits": {}, "notes": []},
}
OTHER_FILES = [
    b'{"images": [{"id": 1}], "annotations": []}',
    b'{"images": [{"id": 1}], "annot',
    b'{"version": "5.2", "shapes": [], "imagePath": "a.jpg"}',
    b'[{"image_id": 1}]',
    b"names: [cell]",
    b"\xff\xd8\xff\xe0",
]


@pytest.fixture
def scoring(tiny_teacher, tiny_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ["-c", tiny_teacher, "--data", tiny_data, "--tsize", 64]


@pytest.mark.parametrize("name", REPORTS)
def test_a_report_replaces_only_one_of_the_same_command(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()

    def is_refused():
        # Once the report's file has passed, the command stops for want of its input.
        assert (
            command(name, *["-n", "yolox-s"] * (name == "compare"), *["empty"] * (name == "check-data"), "--json", file)
            == 1
        )
        return f"is not marked as a report of {name}" in capsys.readouterr().err

    file = tmp_path / "report.json"
    others = [*REPORTS.values(), *({"generator": f"yolox-distill {one}"} for one in REPORTS if one != name)]
    for contents in (*OTHER_FILES, *(json.dumps(report).encode() for report in others)):
        file.write_bytes(contents)
        assert is_refused()
    for contents in ("", json.dumps({"generator": f"yolox-distill {name}"})):
        file.write_text(contents)
        assert not is_refused()


def test_a_report_is_repeated_through_its_link_and_survives_a_full_disk(scoring):
    Path("mine.json").write_text('{"shapes": []}')
    Path("link.json").symlink_to("mine.json")
    words = ("eval", *scoring, "--json", "link.json")
    assert [command(*words), command(*words, "--overwrite"), command(*words)] == [1, 0, 0]
    with disk_full_after(100):
        assert command(*words) == 1
    assert Path("link.json").is_symlink() and json.loads(Path("mine.json").read_text())["images"] == 5


def test_a_report_may_go_into_a_pipe(scoring):
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert command("eval", *scoring, "--json", "pipe") == 0
        assert json.load(reader)["images"] == 5


def test_a_report_is_written_although_printing_fails(scoring, monkeypatch):
    class Gone(io.StringIO):
        def write(self, text):
            raise OSError("the console is gone")

    monkeypatch.setattr(sys, "stdout", Gone())
    with pytest.raises(OSError, match="console is gone"):
        command("eval", *scoring, "--json", "report.json")
    assert json.loads(Path("report.json").read_text())["images"] == 5


@pytest.mark.parametrize("name", ["sheet.png", "sheet.jpg"])
def test_side_by_side_replaces_only_its_own_picture(name, scoring, capsys):
    words = ("side-by-side", *scoring, "--output", name)
    like_a_sheet = np.zeros((344, 320, 3), np.uint8)
    like_a_sheet[:8] = 255
    for photo in (np.full((240, 320, 3), 255, np.uint8), like_a_sheet):
        Image.fromarray(photo).save(name)
        assert command(*words) == 1 and "--overwrite" in capsys.readouterr().err
    assert [command(*words, "--overwrite"), command(*words)] == [0, 0]
    assert Image.open(name).size == (320, 24 + 4 * 324 - 4)


@pytest.mark.slow
def test_plots_replace_only_earlier_plots(tiny_teacher, tiny_data, tmp_path):
    file, keywords = tmp_path / "confusion_matrix.png", {"data": tiny_data, "test_size": 64, "plots": tmp_path}
    Figure(figsize=(1, 1)).savefig(file, dpi=120)
    with pytest.raises(yd.UserError, match="overwrite=True"):
        yd.evaluate(tiny_teacher, **keywords)
    assert list(tmp_path.iterdir()) == [file] and Image.open(file).size == (120, 120)
    yd.evaluate(tiny_teacher, **keywords, overwrite=True)
    yd.evaluate(tiny_teacher, **keywords)
    assert Image.open(file).width > 500


def test_a_picture_that_is_not_named_takes_a_new_name(scoring, capsys):
    Path("side_by_side.png").write_text("earlier")
    assert command("side-by-side", *scoring) == 0
    assert "side_by_side-2.png" in capsys.readouterr().out and Image.open("side_by_side-2.png").width == 320
    assert Path("side_by_side.png").read_text() == "earlier"


@pytest.mark.parametrize(
    "words",
    [
        "eval -c MODEL --data DATA --json locked/a.json",
        "eval -c MODEL --data DATA --plots locked/plots",
        "side-by-side -c MODEL --data DATA --output locked/a.png",
        "predict DATA -c MODEL --output locked/results",
        "label DATA -c MODEL --output locked/task/a.json",
        "check-data DATA --output locked",
        "check-data DATA --json locked/a.json",
        "profile yolox-nano --json locked/a.json",
        "compare -n yolox-nano --teacher MODEL --data DATA --json locked/a.json",
    ],
)
def test_an_output_that_cannot_be_written_is_found_before_the_work(words, tiny_data, tmp_path, monkeypatch, capsys):
    os_open = os.open

    # Permissions would not hold back the superuser.
    def read_only(path, *more, **keywords):
        if "locked" in Path(path).parts:
            raise OSError(errno.EROFS, "Read-only file system")
        return os_open(path, *more, **keywords)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "open", read_only)
    monkeypatch.setattr(Dataset, "tables", None)  # which the work of check-data begins with
    Path("locked").mkdir()
    Path("MODEL").write_text("It would fail to open.")
    assert command(*(tiny_data if word == "DATA" else word for word in words.split())) == 1
    printed = capsys.readouterr()
    assert "could not be written: Read-only file system" in printed.err and not printed.out
