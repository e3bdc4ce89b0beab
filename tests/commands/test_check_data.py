import json
import shutil
import subprocess
import sys
import tempfile

import numpy as np
import pytest
from PIL import Image

from tests.support.commands import command
from yolox_distill.exp import get_exp


@pytest.fixture
def data(tiny_data, tmp_path):
    return shutil.copytree(tiny_data, tmp_path / "data")


def test_the_report_and_the_sheets(data, tmp_path, monkeypatch, capsys):
    shutil.copy(data / "train2017" / "0002.jpg", data / "val2017" / "0003.jpg")
    damaged = data / "train2017" / "0001.jpg"
    damaged.write_bytes(damaged.read_bytes()[:900])
    monkeypatch.chdir(tmp_path)
    assert command("check-data", "data", "--json", "report.json") == 0
    report = json.loads((tmp_path / "report.json").read_text())
    boxes = json.loads((data / "annotations" / "instances_val2017.json").read_text())["annotations"]
    assert (report["format"], report["classes"]) == ("coco", ["circle", "square", "star", "triangle"])
    assert (report["splits"]["train"]["images"], report["splits"]["val"]["boxes"]) == (12, len(boxes))
    assert (report["unreadable"], len(report["duplicates"])) == ([str(damaged)], 1)
    assert "cannot be decoded: 1" in capsys.readouterr().out
    for name in ("labelled.jpg", "augmented.jpg", "smallest.jpg"):
        with Image.open(tmp_path / "YOLOX_outputs" / "check_data" / name) as sheet:
            assert sheet.width > 1000 and np.asarray(sheet).std() > 20


def test_sizes_are_reported_at_the_size_that_new_chooses(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for folder in ("images", "labels"):
        (tmp_path / "data" / folder).mkdir(parents=True)
    pixels = np.zeros((360, 640, 3), np.uint8)
    pixels[177:183, 317:323] = 255
    Image.fromarray(pixels).save("data/images/a.png")
    (tmp_path / "data/labels/a.txt").write_text(f"0 0.5 0.5 {6 / 640} {6 / 360}\n1 0.2 0.5 {40 / 640} {10 / 360}")
    (tmp_path / "data/classes.txt").write_text("speck\nbar")
    assert command("check-data", "data", "--json", "report.json") == command("new", "mine.py", "--data", "data") == 0
    report, printed = json.loads((tmp_path / "report.json").read_text()), capsys.readouterr()
    train = report["splits"]["train"]
    assert train["image_sizes"] == {"360x640": 1}
    assert {name: sides["median"] for name, sides in train["box_sides"].items()} == {"speck": 6, "bar": 20}
    assert tuple(report["input_size"]) == get_exp("mine.py").input_size == (384, 672)
    assert get_exp("mine.py").crop_size == (192, 192)
    assert all("speck (6.3 px, needs closer images)" in text for text in printed)
    # The first close-up is three times as wide as the speck, which is white.
    with Image.open("YOLOX_outputs/check_data/smallest.jpg") as sheet:
        middle = np.asarray(sheet.convert("L"))[124, :200] > 128
    assert middle[72:128].all() and not middle[:60].any() and not middle[140:196].any()


def test_nothing_is_written_into_the_dataset(data, tmp_path, monkeypatch, capsys):
    before = set(data.rglob("*"))
    monkeypatch.chdir(data)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert command("check-data", ".") == 0
    assert len(list(tmp_path.glob("check_data_*/*.jpg"))) == 3
    assert command("check-data", ".", "--output", "sheets") == 1
    assert "is inside the dataset" in capsys.readouterr().err
    assert set(data.rglob("*")) == before


def test_rare_classes_and_images_of_one_colour_get_warnings(data, tmp_path, monkeypatch, capsys):
    file = data / "annotations" / "instances_train2017.json"
    document = json.loads(file.read_text())
    for number, box in enumerate(document["annotations"]):
        box["category_id"] = 4 if number == 0 else 1 + number % 3
    file.write_text(json.dumps(document))
    Image.new("RGB", (64, 64), "red").save(data / "val2017" / "0002.jpg")
    monkeypatch.chdir(tmp_path)
    assert command("check-data", "data", "--json", "report.json") == 0
    report, printed = json.loads((tmp_path / "report.json").read_text()), capsys.readouterr().out
    assert (report["rare_classes"], list(report["one_colour"])) == ({"triangle": 1}, [str(data / "val2017/0002.jpg")])
    assert "almost no boxes to learn from: 1\n  triangle: 1" in printed
    assert "decode to nearly one colour: 1" in printed


def test_a_sheet_replaces_only_an_earlier_sheet(tiny_data, tmp_path, capsys):
    photo = shutil.copy(tiny_data / "val2017" / "0001.jpg", tmp_path / "labelled.jpg")
    before, words = photo.read_bytes(), ("check-data", str(tiny_data), "--output", str(tmp_path))
    assert command(*words) == 1
    assert "--overwrite" in capsys.readouterr().err and photo.read_bytes() == before
    assert (command(*words, "--overwrite"), command(*words)) == (0, 0)


def test_help_needs_no_torch():
    script = (
        "import sys; sys.modules['torch'] = None; from yolox_distill.cli import main; main(['check-data', '--help'])"
    )
    assert "--json" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout


def test_one_image_is_checked_again_and_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("images", "labels"):
        (tmp_path / "data" / folder).mkdir(parents=True)
    Image.new("RGB", (64, 48), "grey").save("data/images/a.jpg")
    (tmp_path / "data/labels/a.txt").write_text("0 0.5 0.5 0.5 0.5")
    (tmp_path / "data/classes.txt").write_text("cell")
    assert [command("check-data", "data", *words) for words in ([], [], ["--output", "YOLOX_outputs/check_data"])] == [
        0
    ] * 3
    assert sorted(file.parent.name for file in tmp_path.glob("*/*/labelled.jpg")) == ["check_data", "check_data-2"]
