"""A number in a label gets the name that was meant, or the run stops."""

import pytest

from tests.support.scene import SCENE, draw, write
from yolox_distill.data.dataset import open_dataset
from yolox_distill.errors import UserError


def names_of(root, numbers, files):
    draw(root / "images/a.jpg", SCENE[0])
    write(root / "labels/a.txt", "".join(f"{number} 0.5 0.5 0.2 0.2\n" for number in numbers))
    for name, content in files.items():
        write(root / name, content)
    table = open_dataset(root).split("train")
    return [table.classes[label] for label in table.labels]


def notes(**ids):
    return {"categories": [{"id": key, "name": name} for name, key in ids.items()], "info": {}}


@pytest.mark.parametrize("name", ["classes.txt", "obj.names", "_darknet.labels", "label_list.txt", "_classes.txt"])
@pytest.mark.parametrize(
    ("text", "line"),
    [("cat\n\ndog\nfox\n", 2), ("\ncat\ndog\nfox", 1), ("cat\ndog\n \u200b\nfox", 3), ("cat\n\ndog\n\nfox\n", 2)],
)
def test_a_blank_line_before_a_name_stops_the_run(tmp_path, name, text, line):
    with pytest.raises(UserError, match=f"{name}, line {line}: this line is blank"):
        names_of(tmp_path, [0, 2], {name: text})


@pytest.mark.parametrize("text", ["cat\ndog\nfox\n\n \n", "cat\r\r\ndog\r\r\nfox\r\r\n"])
def test_blank_lines_at_the_end_and_doubled_line_ends_shift_nothing(tmp_path, text):
    assert names_of(tmp_path, [0, 2], {"classes.txt": text}) == ["cat", "fox"]


@pytest.mark.parametrize(
    ("files", "numbers"),
    [
        ({"classes.txt": "valve\ngauge\npump", "notes.json": notes(valve=2, gauge=0, pump=1)}, [2, 0, 1]),
        ({"classes.txt": "gauge\npump\nvalve", "notes.json": notes(valve="7", gauge=0, pump="3")}, [7, 0, 3]),
        ({"notes.json": notes(valve=2, gauge=0, pump=1)}, [2, 0, 1]),
        ({"classes.txt": "valve\ngauge\npump", "notes.json": notes(valve=0, dial=1, pump=2)}, [0, 1, 2]),
        ({"data.yaml": "train: images\nnames: [valve, gauge, pump]", "classes.txt": "valve\n\npump"}, [0, 1, 2]),
    ],
)
def test_numbers_get_the_names_that_were_meant(tmp_path, files, numbers):
    assert names_of(tmp_path, numbers, files) == ["valve", "gauge", "pump"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"classes.txt": "tap\ndial", "notes.json": notes(valve=1, gauge=0)}, "other classes than .*notes.json"),
        ({"classes.txt": "gauge\nvalve", "notes.json": notes(valve=0, gauge=1)}, "'gauge' is class 0 .* 1 in .*notes"),
        ({"data.yaml": "train: images\nnames: [valve, gauge]", "notes.json": notes(valve=1, gauge=0)}, "1 in .*notes"),
        ({"data.yaml": "train: images\nnames: [cat, dog]", "labels/classes.txt": "dog\ncat"}, "1 in .*classes.txt"),
    ],
)
def test_files_that_number_the_classes_differently_stop_the_run(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        names_of(tmp_path, [0, 1], files)
